import torch
from transformers import Trainer, TrainingArguments

from . import common


def make(models, name, folder, ds, lora, **changes):
    args = common.arguments(TrainingArguments, folder, ds, **changes)
    model = common.pretrained(models / name)
    if ds is not None and ds["zero_optimization"]["stage"] == 3:
        assert all(hasattr(param, "ds_id") for param in model.parameters())
    if lora:
        import peft

        torch.manual_seed(len(name))
        options = {"r": 2, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    return Trainer(model, args, train_dataset=common.rows(24), eval_dataset=common.rows(8, 1))


def train(models, folder, ds, lora=False):
    """It evaluates during and after training, and a second run resumes half way."""
    changes = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    first = make(models, "base", folder, ds, lora, weight_decay=common.DECAY, **changes)
    first.train()
    second = make(
        models,
        "base" if lora else "other",
        folder / "second",
        ds,
        lora,
        weight_decay=common.DECAY,
        **changes,
    )
    second.train(resume_from_checkpoint=str(folder / "checkpoint-2"))
    second.save_model(folder / "final")
    file = "adapter_model.safetensors" if lora else "model.safetensors"
    return common.logged(second, "loss", "grad_norm", "learning_rate", "eval_loss") | {
        "evaluations": [second.evaluate()["eval_loss"]],
        "straight": common.weights(first.model),
        "weights": common.weights(second.model),
        "saved": common.saved(folder / "final" / file, ds),
    }


def train_lora(models, folder, ds):
    return train(models, folder, ds, lora=True)


def train_from_config(models, folder, ds):
    """The config has the optimizer and the schedule, and the best model is loaded at the end."""
    if ds is not None:
        adam = dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")
        warmup = {"warmup_min_lr": common.LR, "warmup_max_lr": "auto", "warmup_num_steps": "auto"}
        ds = ds | {
            "optimizer": {"type": "AdamW", "params": adam},
            "scheduler": {"type": "WarmupLR", "params": warmup},
        }
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
    every = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    trainer = make(models, "base", folder, ds, False, lr_scheduler_type="constant", **best | every)
    trainer.train()
    return common.logged(trainer, "loss", "grad_norm") | {"weights": common.weights(trainer.model)}


def evaluate(models, folder, ds):
    """Without training, which transformers allows only at stage 3."""
    trainer = make(models, "base", folder, ds, False)
    predicted = trainer.predict(common.rows(8, 2)).predictions
    return {"loss": [trainer.evaluate()["eval_loss"]], "logits": predicted[:, 0, 3].tolist()}
