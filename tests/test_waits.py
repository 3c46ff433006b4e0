"""Every wait ends when a peer dies, obeys Ctrl-C, and leaves out time that the job stood still."""

import gc
import os
import re
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import twins
from ranks import on_ranks
from twins import ADAMW, config, from_all_ranks, mlp, mlp_loss, pair, rank, step

import zeroshard

HAS_HOOKS = hasattr(dist.ProcessGroup, "register_pre_hook")
needs_hooks = pytest.mark.skipif(not HAS_HOOKS, reason="this PyTorch has no hooks on collectives")


def start(transport, make=mlp, **own):
    settings = config(transport, optimizer=ADAMW, own=own)
    return zeroshard.initialize(model=twins.build(make), config=settings)[0]


def train(engine, steps=1):
    for _ in range(steps):
        step(engine, mlp_loss, range(engine.world_size))


def die():
    print(f"died at {time.time()}", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def loses_rank_1(transport, when, folder):
    own = int(os.environ["RANK"])
    try:
        if when == "after the script's own start":
            os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
            dist.init_process_group("gloo")
        zeroshard.init_distributed()
        dist.barrier()
        if own == 1 and "start" in when:
            time.sleep(0.2)
            die()
        train(engine := start(transport, lambda: mlp(7, 300, 5)))
        if own == 1 and when == "with a forked worker" and os.fork() == 0:
            time.sleep(12)
            os._exit(0)
        if "save" in when:
            engine.save_checkpoint(folder, "good")
            if own == 1:  # so that it can't finish
                import resource

                signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
                print(f"died at {time.time()}", flush=True)
            engine.save_checkpoint(folder, "bad", async_save=True)
        elif own == 1:
            die()
        if when != "in the last save":
            train(engine, 10_000)
    finally:
        print(f"ended at {time.time()}", flush=True)


@pytest.mark.parametrize(
    "when",
    ["after the start", "after the script's own start", "with a forked worker", "in a save"],
)
def test_a_rank_that_dies_is_named_in_time(forks, transport, when, tmp_path):
    codes, said = forks.run(3, loses_rank_1, transport, when, tmp_path)
    died = float(re.search(r"died at (\S+)", said[1])[1])
    for own in (0, 2):
        assert codes[own] == 1 and "rank 1 exited" in said[own], said
        print(
            transport, when, "named after", float(re.search(r"ended at (\S+)", said[own])[1]) - died
        )
    assert when != "in a save" or [path.name for path in tmp_path.glob("*/*.json")] != []


def test_a_process_ends_though_its_last_save_has_lost_a_rank(forks, transport, tmp_path):
    codes, said = forks.run(2, loses_rank_1, transport, "in the last save", tmp_path)
    assert codes[0] == 1 and "rank 1" in said[0], said
    assert sorted(path.name for path in tmp_path.iterdir()) == ["good", "latest"]


def interrupts_rank_0(transport, when):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if when != "start":
        train(engine := start(transport))
    if os.environ["RANK"] == "1":
        return time.sleep(3)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    began = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        start(transport) if when == "start" else train(engine)
    assert time.monotonic() - began < 2.5


@pytest.mark.parametrize("when", ["start", "step"])
def test_ctrl_c_ends_a_wait(forks, transport, when):
    codes, said = forks.run(2, interrupts_rank_0, transport, when)
    assert codes == [0, 0], said


def is_suspended(transport):
    train(engine := start(transport, timeout_s=2))
    pids = " ".join(map(str, from_all_ranks(os.getpid())))
    if rank() == 1:
        time.sleep(0.2)  # rank 0 is waiting
        subprocess.run(f"kill -STOP {pids}; sleep 4.5; kill -CONT {pids}", shell=True, check=True)
        time.sleep(0.5)
    train(engine)
    train(calm := start(transport), 2)
    twins.assert_same_bits(engine.state_dict(), calm.state_dict())


def test_a_suspended_job_goes_on(forks, transport):
    codes, said = forks.run(2, is_suspended, transport)
    assert codes == [0, 0], said


def times_out_and_starts_anew(transport, notices):
    train(engine := start(transport, timeout_s=0.5))
    time.sleep(2 * rank())
    if rank() == 0 or notices:
        with pytest.raises(RuntimeError, match="rank 1 did not arrive"):
            train(engine)
    twins.train_both(*pair(mlp, config(transport)), mlp_loss)


@pytest.mark.parametrize("notices", [True, False])
def test_a_new_engine_trains_after_a_timeout(forks, transport, notices):
    codes, said = forks.run(2, times_out_and_starts_anew, transport, notices)
    assert codes == [0, 0], said


def makes_groups_and_engines(transport, whole):
    def held():
        return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")]

    counts = []
    for _ in range(5):
        zeroshard.init_distributed()
        group = None if whole else dist.new_group()
        settings = config(transport, optimizer=ADAMW)
        train(engine := zeroshard.initialize(model=mlp(), config=settings, process_group=group)[0])
        engine.destroy()
        dist.destroy_process_group(group)
        del engine, group
        gc.collect()
        time.sleep(0.05)
        counts.append(held())
    assert counts[-1] == counts[1], counts


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="it counts in /proc")
@pytest.mark.parametrize("whole", [True, False])
def test_a_destroyed_group_leaves_nothing_behind(forks, transport, whole):
    codes, said = forks.run(2, makes_groups_and_engines, transport, whole)
    assert codes == [0, 0], said


@needs_hooks
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("plain", [False, True])
@on_ranks(2)
def test_all_ranks_skip_a_batch_for_which_one_ran_out_of_memory(transport, stage, plain):
    engine, twin = pair(lambda: mlp(7, 13, 11, 5), config(transport, stage))

    def fail(_):
        raise torch.OutOfMemoryError("out of memory")

    def arm(module, args, output):
        if (at, rank()) == (2, 1):
            output.register_hook(fail)

    engine.module[1].register_forward_hook(arm)
    for at in range(4):
        failed = torch.zeros(1, device=engine.device)
        try:
            loss = mlp_loss(engine, 2 * at + rank())
            loss.backward() if plain else engine.backward(loss)
        except torch.OutOfMemoryError:
            failed += 1
        dist.all_reduce(failed)
        if failed:
            engine.zero_grad()
        else:
            engine.step()
            twin.step(mlp_loss, [2 * at, 2 * at + 1])
    assert engine.global_steps == 3
    twin.check(engine)


@needs_hooks
@on_ranks(2)
def test_ranks_may_decode_unequally_long_and_then_gather_objects(transport):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = GPT2Config(vocab_size=32, n_embd=8, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=2)
    engine, twin = pair(lambda: GPT2LMHeadModel(sizes).eval(), config(transport))

    def decode(model, count):
        options = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
        return model.generate(twins.tokens(1, 3, seed=count), **options).tolist()

    for _ in range(2):
        gathered = from_all_ranks(decode(engine.module, [2, 9][rank()]))
        assert gathered == [decode(twin.model, count) for count in (2, 9)]


@on_ranks(2)
def test_one_rank_may_list_keys_and_shapes(transport):
    engine, twin = pair(mlp, config(transport))
    if rank() == 0:
        shapes = {key: value.shape for key, value in engine.module.state_dict().items()}
        assert shapes == {key: value.shape for key, value in twin.model.state_dict().items()}
    dist.barrier()


@on_ranks(2)
def test_errors_have_the_promised_types(transport):
    engine = start(transport)
    for kind, call in [
        (ValueError, lambda: engine.save_checkpoint("s3://bucket/x")),
        (ValueError, lambda: engine.load_checkpoint("s3://bucket/x")),
        (ValueError, lambda: engine.save_checkpoint("unused", tag="a/b")),
        (ValueError, lambda: engine.save_checkpoint("unused", keep=0)),
        (OSError, lambda: engine.save_checkpoint("/dev/null/saves")),
    ]:
        with pytest.raises(kind) as caught:
            call()
        assert isinstance(caught.value, RuntimeError)
