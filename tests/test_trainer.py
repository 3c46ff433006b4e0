"""Hugging Face's Trainer: ours on several ranks against the stock one in a single process.

As a program, this file runs the stock Trainer.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import twins
from ranks import on_ranks
from twins import assert_follows, assert_same_bits, shared_folder

pytest.importorskip("transformers", "5.27")

STEPS, BATCH = 6, 8
RUNS = {
    "full": {},
    "lora": {"lora": True, "activation_checkpointing": True},
    "smoothed": {"label_smoothing_factor": 0.1, "optim": "sgd", "learning_rate": 0.5},
}
AUTO = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto"},
}
AUTO_ADAMW = {
    "type": "AdamW",
    "params": {"lr": "auto", "betas": "auto", "eps": "auto", "weight_decay": "auto"},
}


def llama(lora=False):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 32}
    config = transformers.LlamaConfig(num_attention_heads=2, tie_word_embeddings=True, **sizes)
    model = transformers.LlamaForCausalLM(config)
    if not lora:
        return model
    import peft

    options = {"r": 2, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))


def dataset(count, seed):
    """Samples with unequal numbers of labels, so that a mean of means would be wrong."""
    ids = twins.tokens(count, 10, seed=seed).cpu()
    lengths = torch.arange(count)[:, None] % 7
    labels = ids.masked_fill(torch.arange(10) < lengths, -100)
    return [{"input_ids": a, "labels": b} for a, b in zip(ids, labels, strict=True)]


def make_trainer(folder, ranks, config=None, lora=False, callbacks=None, **arguments):
    """An epoch is two steps and a half, so its last window is short."""
    import transformers

    defaults = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 4 // ranks,
        "gradient_accumulation_steps": BATCH // 2 // ranks,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-3,
        "weight_decay": 0.3,
        "max_grad_norm": 0.3,
        "warmup_steps": 2,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_strategy": "no",
        "use_cpu": twins.DEVICE == "cpu",
        "disable_tqdm": True,
    }
    args = transformers.TrainingArguments(str(folder), **defaults | arguments)
    parts = {"train_dataset": dataset(20, 1), "eval_dataset": dataset(8, 2), "callbacks": callbacks}
    if config is None:
        trainer = transformers.Trainer(llama(lora), args, **parts)
    else:
        from zeroshard.transformers import Trainer

        trainer = Trainer(llama(lora), args, zeroshard_config=config, **parts)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def curves(trainer):
    history, keys = trainer.state.log_history, ["loss", "learning_rate", "grad_norm", "eval_loss"]
    return {key: [line[key] for line in history if key in line] for key in keys}


def saved(folder):
    from safetensors.torch import load_file

    [file] = Path(folder).glob("*model.safetensors")
    return load_file(file)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    subprocess.run([sys.executable, __file__, folder], check=True, capture_output=True)
    return folder


def assert_like_stock(trainer, folder, stock):
    want = json.loads((stock / "curves.json").read_text())
    assert len(want["loss"]) == STEPS and max(want["grad_norm"]) > 0
    for key, values in curves(trainer).items():
        assert values == pytest.approx(want[key], rel=2e-5), key
    trainer.save_model(str(folder / "end"))
    assert saved(folder / "end").keys() == saved(stock / "end").keys()
    assert_follows(saved(folder / "end"), saved(stock / "end"), saved(stock / "start"), 1e-3)


@pytest.mark.parametrize("run", RUNS)
@on_ranks(2)
def test_stage_3_logs_and_saves_what_the_stock_trainer_does(transport, run, stock):
    with shared_folder() as folder:
        trainer = make_trainer(folder, 2, twins.config(transport, **AUTO), **RUNS[run])
        trainer.train()
        assert trainer.engine.memory_report()["bytes_gathered"] > 0
        assert_like_stock(trainer, folder, stock / run)


@pytest.mark.parametrize("stage", [1, 3])
@on_ranks(2)
def test_the_configs_optimizer_and_schedule_take_the_arguments(stage, stock):
    steps = {"warmup_num_steps": "auto", "total_num_steps": "auto", "warmup_type": "linear"}
    schedule = {"type": "WarmupDecayLR", "params": {"warmup_max_lr": "auto"} | steps}
    with shared_folder() as folder:
        csv = {"enabled": True, "output_path": folder, "job_name": "job"}
        config = twins.config("auto", stage, optimizer=AUTO_ADAMW, csv_monitor=csv)
        trainer = make_trainer(folder, 2, config)
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        assert_like_stock(trainer, folder, stock / "full")
        assert before != trainer.evaluate()["eval_loss"]
        rows = (folder / "job/Train_Samples_train_loss.csv").read_text().split()[1:]
        assert [float(row.split(",")[1]) for row in rows] == pytest.approx(curves(trainer)["loss"])

        trainer = make_trainer(folder, 2, config | {"scheduler": schedule})
        for _ in range(2):
            trainer.train()
            rates = curves(trainer)["learning_rate"]
            assert max(rates) == 0.01 and rates[0] == 0 < rates[-1] < rates[-2]


@pytest.mark.parametrize("run", ["full", "lora"])
def test_a_run_resumes_at_another_world_size(run, stock, tmp_path):
    (tmp_path / "checkpoint-4").mkdir()
    (tmp_path / "checkpoint-4/scheduler.pt").write_text("left by another run")
    save_on_two_ranks(folder=tmp_path, run=run)
    # A kill during the last save leaves its folder without the Trainer's state.
    (tmp_path / "checkpoint-6/trainer_state.json").unlink()
    resume_on_one_rank(folder=tmp_path, run=run, stock=stock)


@on_ranks(2)
def save_on_two_ranks(folder, run):
    saves = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 2}
    make_trainer(folder, 2, twins.config("auto"), **RUNS[run] | saves).train()


@on_ranks(1)
def resume_on_one_rank(folder, run, stock):
    assert sorted(path.name for path in folder.iterdir()) == ["checkpoint-4", "checkpoint-6"]
    trainer = make_trainer(folder, 1, twins.config("auto", stage=2), **RUNS[run])
    trainer.train(resume_from_checkpoint=True)
    assert trainer.engine.micro_steps > 0 and trainer._initial_global_step == 4
    assert_like_stock(trainer, folder, stock / run)
    with pytest.raises(ValueError, match="has no training state"):
        trainer.state.save_to_json(str(folder / "end/trainer_state.json"))
        trainer.train(resume_from_checkpoint=str(folder / "end"))


def test_a_deepspeed_jobs_run_resumes_with_its_schedule(stock, tmp_path):
    save_as_deepspeed(folder=tmp_path)
    resume_deepspeeds(folder=tmp_path, stock=stock)


@on_ranks(2, standing_in=True)
def save_as_deepspeed(folder):
    from library_jobs.common import start_accelerate

    start_accelerate(config := twins.config("torch", stage=2, **AUTO))
    own = {"deepspeed": config, "accelerator_config": {"use_configured_state": True}}
    make_trainer(folder, 2, use_cpu=False, save_strategy="steps", save_steps=4, **own).train()


@on_ranks(1)
def resume_deepspeeds(folder, stock):
    trainer = make_trainer(folder / "second", 1, twins.config("auto"))
    trainer.train(resume_from_checkpoint=str(folder / "checkpoint-4"))
    assert_like_stock(trainer, folder, stock / "full")


@on_ranks(2)
def test_callbacks_see_each_phase_and_the_best_model_is_loaded(transport):
    import transformers

    class Spy(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            seen.append(trainer.engine.global_steps)

        def on_step_end(self, args, state, control, model, **_):
            seen.append(trainer.engine.global_steps)
            weights[state.global_step] = trainer.engine.state_dict()
            control.should_training_stop = state.global_step == 4

    seen, weights = [], {}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "epoch"}
    saves = {"save_strategy": "steps", "save_steps": 2, "greater_is_better": False}
    with shared_folder() as folder:
        trainer = make_trainer(folder, 2, twins.config(transport), callbacks=[Spy], **best | saves)
        trainer.compute_metrics = lambda _: {"epoch": trainer.state.global_step}
        trainer.train()
        assert seen == [0, 1, 1, 2, 2, 3, 3, 4]
        assert_same_bits(trainer.engine.state_dict(), weights[2])
        opened = transformers.AutoModelForCausalLM.from_pretrained(folder / "checkpoint-2")
        assert_same_bits(opened.state_dict(), weights[2])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@on_ranks(2)
def test_16_bits_follow_fp32_and_a_skipped_step_leaves_the_schedule(precision, stock):
    want = json.loads((stock / "full/curves.json").read_text())
    config = twins.config("auto", fp16={"enabled": "auto", "initial_scale_power": 8})
    with shared_folder() as folder:
        trainer = make_trainer(folder, 2, config, **{precision: True})
        trainer.train()
        assert curves(trainer)["loss"] == pytest.approx(want["loss"], rel=2e-3)
        assert curves(trainer)["grad_norm"] == pytest.approx(want["grad_norm"], rel=3e-2)
        trainer.save_model(str(folder / "end"))
        assert_follows(*map(saved, [folder / "end", stock / "full/end", stock / "full/start"]), 0.1)
        assert json.loads((folder / "end/config.json").read_text())["dtype"] == "float32"
        if precision == "fp16":
            config["fp16"]["initial_scale_power"] = 40
            trainer = make_trainer(folder, 2, config, fp16=True)
            trainer.train()
            assert trainer.engine.skipped_steps == STEPS
            assert curves(trainer)["learning_rate"] == [0] * STEPS


@on_ranks(2)
def test_what_changes_after_an_evaluation_counts_in_training(transport, stock):
    with shared_folder() as folder:
        trainer = make_trainer(folder, 2, twins.config(transport), learning_rate=9, max_grad_norm=9)
        trainer.model.model.layers.requires_grad_(False)
        trainer.evaluate()
        trainer.model.requires_grad_(True)
        trainer.args.learning_rate, trainer.args.max_grad_norm = 0.01, 0.3
        trainer.train()
        assert_like_stock(trainer, folder, stock / "full")
        trainer.args.max_grad_norm = 1
        with pytest.raises(ValueError, match=r"set trainer\.optimizer = None"):
            trainer.train()


@on_ranks(2)
def test_a_second_trainer_takes_over_the_masters(transport):
    with shared_folder() as folder:
        first, second = (make_trainer(folder, 2, twins.config(transport), bf16=True) for _ in "12")
        first.evaluate()
        engine = first.engine
        first.train()
        assert first.engine is engine
        first.save_model(str(folder / "first"))
        second.model = first.model
        second.save_model(str(folder / "second"))
        assert_same_bits(saved(folder / "second"), saved(folder / "first"))
        second.train()
        assert curves(second)["loss"][0] < curves(first)["loss"][0]


@on_ranks(2)
def test_adapters_are_saved_from_any_base_and_float_labels_stay_whole():
    import peft
    import transformers

    from zeroshard.transformers import Trainer

    class Regression(torch.nn.Sequential):
        def forward(self, x, labels):
            output = super().forward(x)
            return {"loss": (output - labels).square().mean(), "logits": output}

    data = [{"x": torch.ones(3), "labels": torch.tensor([1.26])}] * 4
    config = twins.config("auto")
    with shared_folder() as folder:
        args = make_trainer(folder, 2, config, bf16=True, eval_strategy="no").args
        plain = Regression(torch.nn.Linear(3, 1))
        model = peft.get_peft_model(plain, peft.LoraConfig(target_modules=["0"]))
        trainer = Trainer(model, args, train_dataset=data, zeroshard_config=config)
        assert trainer.predict(data).label_ids.flatten().tolist() == pytest.approx([1.26] * 4)
        trainer.save_model(str(folder / "plain"))
        assert len(saved(folder / "plain")) == 2

        llama().save_pretrained(folder / "base", is_main_process=twins.rank() == 0)
        torch.distributed.barrier()
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
        model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
        trainer = Trainer(model, args, train_dataset=dataset(20, 1), zeroshard_config=config)
        trainer.train()
        trainer.save_model(str(folder / "added"))
        opened = transformers.AutoModelForCausalLM.from_pretrained(folder / "added")
        assert opened.model.layers[0].self_attn.q_proj.lora_B["default"].weight.any()


@on_ranks(2)
def test_contradictions_and_other_engines_are_refused():
    with shared_folder() as folder:
        config = {"gradient_clipping": 2, "optimizer": {"type": "AdamW", "params": {"lr": 0.5}}}
        with pytest.raises(ValueError, match=r"clipping is 2.*Trainer has 0\.3.*lr is 0\.5"):
            make_trainer(folder, 2, config)
        with pytest.raises(ValueError, match=r"bf16\.enabled is true, but the Trainer has false"):
            make_trainer(folder, 2, {"bf16": {"enabled": True}})
        schedule = {"type": "WarmupDecayLR", "params": {"total_num_steps": 99}}
        with pytest.raises(ValueError, match="total_num_steps is 99, but the Trainer has 6"):
            make_trainer(folder, 2, {"scheduler": schedule}).train()
        with pytest.raises(ValueError, match="auto_find_batch_size"):
            make_trainer(folder, 2, {}, auto_find_batch_size=True)
        if twins.DEVICE == "cpu":
            with pytest.raises(ValueError, match="use_cpu=True"):
                make_trainer(folder, 2, {}, use_cpu=False)


if __name__ == "__main__":
    for name, arguments in RUNS.items():
        out = Path(sys.argv[1], name)
        plain = make_trainer(out, 1, **arguments | {"use_cpu": True})
        plain.save_model(str(out / "start"))
        plain.train()
        plain.save_model(str(out / "end"))
        (out / "curves.json").write_text(json.dumps(curves(plain)))
