"""Checkpoints that real DeepSpeed wrote load at any world size and stage, with no DeepSpeed."""

import os
import shutil
from pathlib import Path

import deepspeed_run
import pytest
import torch
from deepspeed_run import CLIENT_STATE, RUNS, STEPS, Net, train
from ranks import on_ranks
from safetensors.torch import load_file
from twins import assert_follows, assert_same_bits, rank, shared_folder

import zeroshard
from zeroshard._checkpoint import deepspeed_files

FIXTURES = Path(__file__).parent / "fixtures/deepspeed"


def start(run, transport="auto", stage=3):
    """From other weights than the saved run's."""
    return deepspeed_run.start(zeroshard, run, 1, stage, zeroshard={"transport": transport})


def copy_of(run, folder):
    if rank() == 0:
        shutil.copytree(FIXTURES / run, folder, dirs_exist_ok=True)
    torch.distributed.barrier()
    return folder / f"global_step{STEPS}"


@pytest.mark.parametrize("ranks, stage", [(1, 0), (2, 1), (2, 3), (4, 2), (4, 3)])
@on_ranks()
def test_all_state_carries_over(ranks, stage, transport):
    for run in RUNS:
        engine, facts = (
            start(run, transport, stage),
            load_file(FIXTURES / run / "facts.safetensors"),
        )
        path, client = engine.load_checkpoint(FIXTURES / run)
        assert path.endswith(f"global_step{STEPS}") and engine.global_steps == STEPS
        assert client.keys() == CLIENT_STATE.keys() and client["args"] == CLIENT_STATE["args"]
        assert torch.equal(client["seen"], CLIENT_STATE["seen"])
        numbers = [engine.skipped_steps, engine.loss_scale, *engine.get_lr()]
        assert numbers == pytest.approx(facts["numbers"].tolist(), rel=1e-12)

        state, first = engine.state_dict(), Net(0).to(engine.module.mix.weight.dtype).state_dict()
        for name in ("frozen.weight", "frozen.bias"):
            assert torch.equal(state[name], first[name].float())
        assert torch.equal(state["shift"], Net(0).shift)
        trained = {n: p for n, p in engine.module.named_parameters() if p.requires_grad}
        masters = {name: facts[name] for name in trained}
        assert_same_bits({name: state[name] for name in trained}, masters)
        for name, param in trained.items():
            own = engine.optimizer.state[param]
            assert own["step"] == STEPS - engine.skipped_steps
            for key in ("exp_avg", "exp_avg_sq"):
                assert torch.equal(own[key].cpu(), facts[f"{key}:{name}"])

        train(engine, range(STEPS, STEPS + 2))
        later = {name: facts[f"later:{name}"] for name in trained}
        assert_follows(engine.state_dict(), later, masters, 1e-4 if "fp32" in run else 0.03)


@on_ranks(2)
def test_our_later_save_wins_and_the_converter_reads_deepspeeds():
    from zeroshard.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as read

    with shared_folder() as folder:
        copy_of("2-fp32", folder)
        (engine := start("2-fp32")).load_checkpoint(folder)
        assert_same_bits(
            dict(sorted(read(folder).items())), dict(sorted(engine.state_dict().items()))
        )
        train(engine, [STEPS])
        engine.save_checkpoint(folder)
        assert engine.load_checkpoint(folder)[0].endswith(f"global_step{STEPS + 1}")
        assert (
            engine.load_checkpoint(folder, f"global_step{STEPS}") and engine.global_steps == STEPS
        )


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def flip_a_master(file):
    master = deepspeed_files.load(file)
    data, flat = file.read_bytes(), master["optimizer_state_dict"]["fp32_flat_groups"][0]
    at = data.index(flat.detach().numpy().tobytes())
    file.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])


@on_ranks(2)
def test_what_can_not_be_loaded_is_named_and_changes_nothing():
    engine = start("3-fp32")
    before, last = engine.state_dict(), "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    for harm, message in [
        (lambda path: torch.save(Trap(path / "ran"), path / last), r"construct \w+\.mkdir"),
        (lambda path: (path / last).unlink(), "the files of 2 ranks"),
        (lambda path: os.truncate(path / last, 999), f"{last} is damaged"),
        (lambda path: flip_a_master(path / last), f"{last} is damaged.*CRC"),
        (lambda path: torch.save({"optimizer_state_dict": {}}, path / last), "doesn't know"),
        (lambda path: (path / "mp_rank_01_model_states.pt").touch(), "tensor, pipeline or"),
        (lambda path: (path.parent / "latest").unlink(), "DeepSpeed's.*as the tag"),
    ]:
        with shared_folder() as folder:
            path = copy_of("3-fp32", folder)
            if rank() == 0:
                harm(path)
            torch.distributed.barrier()
            with pytest.raises(RuntimeError, match=message):
                engine.load_checkpoint(folder)
            assert not (path / "ran").exists()
    assert_same_bits(engine.state_dict(), before)
    other = zeroshard.initialize(model=Net(1), optimizer=torch.optim.RMSprop, config={})[0]
    with pytest.raises(RuntimeError, match=r"state of Adam.*load without the optimizer's state"):
        other.load_checkpoint(FIXTURES / "3-fp32")
    other.load_checkpoint(FIXTURES / "3-fp32", load_optimizer_states=False)
    assert torch.equal(other.module.frozen.weight.cpu(), Net(0).frozen.weight)


@on_ranks(2)
def test_other_folders_and_urls_are_refused():
    engine = start("3-fp32")
    with shared_folder() as folder:
        (folder / "step1").mkdir(exist_ok=True)
        (folder / f"step1/__{rank()}_0.distcp").touch()
        for path in (folder, folder / "step1"):
            with pytest.raises(RuntimeError, match="dcp_to_torch"):
                engine.load_checkpoint(path)
    for call in (engine.save_checkpoint, engine.load_checkpoint, engine.save_16bit_model):
        for url in ("s3://bucket/x", Path("gs://bucket/x")):
            with pytest.raises(RuntimeError, match=r"is a URL.*mount"):
                call(url)


@on_ranks(2, standing_in=True)
def test_groups_count_as_deepspeeds_do():
    import deepspeed

    def with_groups(order):
        model = Net(1)
        params = [[model.embed.weight, model.mix.weight], [model.mix.bias, model.head.bias], []]
        optimizer = torch.optim.AdamW([{"params": params[number]} for number in order])
        return deepspeed.initialize(model=model, optimizer=optimizer, config={})[0]

    (engine := with_groups([0, 2, 1])).load_checkpoint(FIXTURES / "3-fp32")
    assert [group["weight_decay"] for group in engine.optimizer.param_groups] == [0.1, 0]
    with pytest.raises(ValueError, match="build the groups in the saved order"):
        with_groups([1, 0]).load_checkpoint(FIXTURES / "3-fp32")
