"""The names of DeepSpeed's that scripts and libraries use, and their habits."""

import importlib
import io
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from twins import (
    BF16,
    DEVICE,
    adamw,
    assert_same_bits,
    build,
    config,
    mlp,
    mlp_loss,
    pair,
    rank,
    shared_folder,
    step,
    train_both,
)

import zeroshard
from zeroshard._deepspeed.spellings import MODULES

SMALL = {"stage3_param_persistence_threshold": 13}


@on_ranks(2, standing_in=True)
def test_every_name_is_one_object_under_both_packages():
    for path in MODULES:
        ours, theirs = (
            importlib.import_module(f"{root}.{path}".rstrip("."))
            for root in ("zeroshard", "deepspeed")
        )
        for name in theirs.__all__:
            assert getattr(ours, name) is getattr(theirs, name)
    assert zeroshard.comm.all_reduce is dist.all_reduce
    assert zeroshard.DeepSpeedEngine is zeroshard.Engine


@on_ranks(2, standing_in=True)
def test_what_is_not_offered_is_named_however_it_is_reached():
    import deepspeed

    engine, _ = pair(mlp, config("auto"))
    for code, name in [
        ("import deepspeed.pipe", "deepspeed.pipe"),
        ("from deepspeed.utils import groups", "deepspeed.utils.groups"),
        ("from deepspeed import init_inference", "deepspeed.init_inference"),
        ("deepspeed.zero.TiledLinear", "deepspeed.zero.TiledLinear"),
        ("deepspeed.get_accelerator().op_builder_dir", "op_builder_dir"),
        ("engine.train_batch", "train_batch"),
    ]:
        with pytest.raises((ImportError, AttributeError), match=f"standing in.*{name}"):
            exec(code, {"deepspeed": deepspeed, "engine": engine})


@on_ranks(2)
def test_a_stage_3_parameter_says_what_it_is(transport):
    from zeroshard.runtime.zero.partition_parameters import ZeroParamStatus

    engine, _ = pair(mlp, config(transport, zero=SMALL))
    params = list(engine.parameters())
    assert len({param.ds_id for param in params}) == 4
    for param in params:
        assert (param.ds_numel, param.ds_shape) == (param.numel(), param.shape)
        with zeroshard.zero.GatheredParameters(param):
            assert param.ds_status == ZeroParamStatus.AVAILABLE
        assert param.ds_status == ZeroParamStatus.NOT_AVAILABLE
    torch.save(params, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()))[1], params[1])
    engine.destroy()
    params += pair(mlp, config(transport, 2))[0].parameters()
    assert not any(hasattr(param, "ds_id") for param in params)


@pytest.mark.parametrize("modifier", [None, 0])
@on_ranks(2)
def test_one_rank_may_gather_by_itself_while_the_others_go_on(transport, modifier):
    engine, twin = pair(mlp, config(transport, zero=SMALL))
    for at in range(3):
        for name, param in engine.module.named_parameters() if rank() == 0 else ():
            with zeroshard.zero.GatheredParameters([param], modifier_rank=modifier):
                torch.testing.assert_close(param.data.cpu(), twin.weights()[name])
        if at == 1 and hasattr(dist.group.WORLD, "register_pre_hook"):
            dist.barrier()
        step(engine, mlp_loss, [2 * at, 2 * at + 1])
        twin.step(mlp_loss, [2 * at, 2 * at + 1])
    twin.check(engine)


@on_ranks(2)
def test_a_write_by_a_rank_that_gathered_by_itself_is_refused(transport):
    engine, _ = pair(mlp, config(transport, zero=SMALL))
    for param in engine.module[0].parameters() if rank() == 0 else ():
        refusal = pytest.raises(RuntimeError, match="not every rank entered")
        with refusal, zeroshard.zero.GatheredParameters(param, modifier_rank=0):
            param.data.add_(1)
    engine._parts.world.share("the end", "")


@on_ranks(2)
def test_the_ranks_may_list_parameters_in_any_order(transport):
    with zeroshard.zero.Init(config_dict_or_path=config(transport)):
        model = build(mlp)
    for value in (1, 2):
        params = list(model.parameters())[:: 1 - 2 * rank()]
        with zeroshard.zero.GatheredParameters(params, modifier_rank=0):
            for param in params if rank() == 0 else ():
                nn.init.constant_(param, value)
        assert all((param == value).all() for param in model.parameters())
        if value == 1:
            zeroshard.initialize(model=model, config=config(transport))


@on_ranks(2)
def test_ranks_that_hold_the_whole_model_need_not_meet_to_call_it():
    engine, twin = pair(mlp, config("torch"))
    with zeroshard.zero.GatheredParameters(engine.parameters()), torch.no_grad():
        for batch in range(1 + 3 * rank()):
            assert mlp_loss(engine, batch) == mlp_loss(twin.model, batch)
        dist.barrier(async_op=True).wait()  # in which a rank serves nobody
    train_both(engine, twin, mlp_loss)


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_whole_state_can_be_read_and_written_in_fp32(transport, stage):
    utils = zeroshard.utils
    engine, _ = pair(mlp, config(transport, stage, bf16=BF16), adamw)
    param, name = engine.module[0].weight, "0.weight"
    assert utils.safe_get_full_grad(param) is None
    assert utils.safe_get_full_optimizer_state(param, "exp_avg") is None
    exact = torch.full(param.shape, 1 + 2**-12, device=DEVICE)
    utils.safe_set_full_fp32_param(param, exact)
    assert torch.equal(utils.safe_get_full_fp32_param(param), exact) and (param == 1).all()
    assert torch.equal(engine.state_dict()[name], exact.cpu())
    engine.backward(mlp_loss(engine, rank()))
    gradient = utils.safe_get_full_grad(param)
    assert gradient.dtype == torch.float32 and torch.equal(gradient.bfloat16(), param.grad)
    utils.safe_set_full_grad(param, torch.full_like(exact, 2))
    engine.step()
    torch.testing.assert_close(
        utils.safe_get_full_optimizer_state(param, "exp_avg"), exact * 0 + 0.2
    )
    utils.safe_set_full_optimizer_state(param, exact, "exp_avg_sq")
    assert torch.equal(engine.optimizer.optimizer.state[param]["exp_avg_sq"], exact)
    assert not hasattr(engine.optimizer.optimizer, "optimizer")


@on_ranks(1)
def test_schedule_and_optimizer_classes_equal_the_configs():
    from zeroshard.ops.adagrad import DeepSpeedCPUAdagrad
    from zeroshard.ops.lamb import FusedLamb
    from zeroshard.ops.lion import FusedLion
    from zeroshard.runtime import lr_schedules

    for make, kind, name, params in [
        (FusedLion, "Lion", "WarmupLR", {"warmup_min_lr": 0.01, "warmup_max_lr": 0.1}),
        (FusedLamb, "Lamb", "WarmupDecayLR", {"total_num_steps": 3000, "warmup_min_lr": 0.01}),
        (
            DeepSpeedCPUAdagrad,
            "Adagrad",
            "WarmupCosineLR",
            {"total_num_steps": 9, "warmup_min_ratio": 0.5, "warmup_num_steps": 2},
        ),
        (FusedLion, "Lion", "OneCycle", {"cycle_min_lr": 0.01, "cycle_max_lr": 0.1}),
        (FusedLion, "Lion", "LRRangeTest", {"lr_range_test_min_lr": 0.01}),
    ]:
        optimizer = make((model := build(mlp)).parameters(), lr=0.05)
        scheduler = getattr(lr_schedules, name)(optimizer, *params.values())
        keys = {
            "optimizer": {"type": kind, "params": {"lr": 0.05}},
            "scheduler": {"type": name, "params": params},
        }
        engines = [
            zeroshard.initialize(None, model, optimizer, lr_scheduler=scheduler, config={})[0],
            zeroshard.initialize(model=build(mlp), config=keys)[0],
        ]
        for engine in engines:
            step(engine, mlp_loss, range(4))
        assert_same_bits(*(engine.state_dict() for engine in engines))
        assert not torch.equal(model[0].weight, build(mlp)[0].weight)


@on_ranks(2, standing_in=True)
def test_state_dicts_gather_only_what_is_read(transport):
    import deepspeed

    settings = config(transport)
    with deepspeed.zero.Init(config_dict_or_path=settings):
        model = build(lambda: mlp(7, 6, 6, 5))
    state, plain = model.state_dict(), build(lambda: mlp(7, 6, 6, 5)).state_dict()
    assert [value.shape for value in state.values()] == [value.shape for value in plain.values()]
    assert sum(param._zeroshard.engine is None for param in model.parameters()) <= 2
    assert torch.equal(state["0.weight"], plain["0.weight"])
    engine = deepspeed.initialize(model=model, optimizer=adamw, config=settings)[0]
    step(engine, mlp_loss, [0, 1])
    with mock.patch.object(engine._parts.world, "run", side_effect=AssertionError):
        state, moments = model.state_dict(), engine.optimizer.state_dict()
    whole = engine.state_dict()
    if rank() == 0:
        torch.save([state, moments], file := io.BytesIO())
        state, moments = torch.load(io.BytesIO(file.getvalue()))
        assert_same_bits(state, whole)
        assert type(moments["state"][0]["exp_avg"]) is torch.Tensor
    engine.state_dict()


@on_ranks(2, standing_in=True)
def test_one_rank_saves_a_tied_model_as_transformers_does(transport, tmp_path):
    from models import hugging_face
    from safetensors.torch import load_file

    engine, twin = pair(lambda: hugging_face("llama", tie_word_embeddings=True), config(transport))
    if rank() == 0:
        for name, model in [("got", engine.module), ("want", twin.model)]:
            model.save_pretrained(tmp_path / name)
        assert_same_bits(*(load_file(tmp_path / n / "model.safetensors") for n in ("got", "want")))
    engine.state_dict()


@on_ranks(2, standing_in=True)
def test_a_second_engine_takes_the_model_over_and_it_is_never_whole(transport):
    import deepspeed

    engine, twin = pair(lambda: mlp(7, 6, 6, 5), config(transport))
    train_both(engine, twin, mlp_loss)
    tester = deepspeed.initialize(model=engine.module, config=config(transport))[0]
    twin.check(tester)
    tester.destroy()
    assert sum(param._zeroshard.engine is None for param in engine.module.parameters()) <= 2
    torch.testing.assert_close(mlp_loss(engine.module, 0), mlp_loss(twin.model, 0))


class Sampler:
    position = 0


@on_ranks(2, standing_in=True)
def test_files_are_deepspeeds_and_objects_load_only_if_allowed():
    from deepspeed.utils import zero_to_fp32

    engine, _ = pair(mlp, config("auto", bf16=BF16))
    step(engine, mlp_loss, [0, 1])
    masters, sampler = engine.state_dict(), Sampler()
    sampler.position = 7
    with shared_folder() as folder:
        engine.save_checkpoint(folder, "one", {"sampler": sampler})
        with pytest.raises(AttributeError, match=r"client_state\['sampler'\].*add_safe_globals"):
            _ = engine.load_checkpoint(folder)[1]["sampler"].position
        with torch.serialization.safe_globals([Sampler]):
            assert engine.load_checkpoint(folder)[1]["sampler"].position == 7
        engine.save_16bit_model(folder)
        rounded = {name: value.bfloat16() for name, value in masters.items()}
        assert_same_bits(torch.load(folder / "pytorch_model.bin"), rounded)
        loaded = zero_to_fp32.load_state_dict_from_zero_checkpoint(mlp(), folder, "one")
        assert_same_bits(loaded.state_dict(), masters)
        with pytest.raises(RuntimeError, match="not a complete checkpoint"):
            zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(folder, "two")


@on_ranks(2, standing_in=True)
def test_accelerate_that_sees_one_process_is_refused():
    if DEVICE != "cpu":
        pytest.skip("on a GPU it finds the back end by itself")
    from accelerate import PartialState
    from library_jobs.common import start_accelerate

    start_accelerate(None)
    try:
        with mock.patch.dict(os.environ, ACCELERATE_USE_DEEPSPEED="true"):
            PartialState()
        with pytest.raises(RuntimeError, match=r"2 ranks, but Accelerate sees 1.*gloo"):
            pair(mlp, config("auto"))
    finally:
        start_accelerate(None)


@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2, simulated=True)
def test_offloaded_states_leave_the_gpu_and_come_back_when_needed(stage):
    from simulated_gpu import Recorder

    def held():
        with Recorder() as log:
            return log.start_bytes

    engines = [
        pair(lambda: mlp(64, 64, 64), config("torch", stage, bf16=BF16), adamw)[0] for _ in "ab"
    ]
    for at in range(3):
        for engine in engines:
            step(engine, mlp_loss, [at, at + 3])
        before = held()
        engines[0].offload_states()
        assert before - held() >= 12 * 64 * 64
        with torch.no_grad():
            assert mlp_loss(engines[0], 0) == mlp_loss(engines[1], 0)
        if at == 0:
            engines[0].reload_states()
    assert_same_bits(*(engine.state_dict() for engine in engines))
