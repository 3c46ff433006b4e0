"""A signal's handler may raise at any moment. Nothing then hangs, or is silently wrong.

``ZEROSHARD_TEST_MOMENTS=all`` tries every moment of a step, and not just some.
"""

import faulthandler
import gc
import itertools
import os
import random
import re
import signal
import tempfile
import threading
import time
from contextlib import contextmanager, nullcontext

import pytest
import torch
import twins
from moments import Mishap, moments_of, press_ctrl_c, raise_mishap, struck_at
from ranks import on_ranks
from twins import ADAMW, config, from_all_ranks, mlp, mlp_loss, rank, world_size
from zeroshard.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as read

import zeroshard

IS_ALL = os.environ.get("ZEROSHARD_TEST_MOMENTS") == "all"
STRIKES = {"ctrl-c": press_ctrl_c, "raise": raise_mishap}
# Where our records and Rust's, or PyTorch's modes, are one line from agreeing.
DELICATE = [
    r"^run@\d+ < /_ranks/world\S+ < /_params/sharded",
    r"^_carry_through@.* < /_ranks/ctrl_c",
    r"^run@\d+ < /_ranks/world\S+ < /_executors/",
    r"^leave@",
    r"^__init__@\d+ < /_bridge/tensors",
    r"^step@\d+ < /_optim/optimizers",
]
USE_IS_LOST = "call initialize again"


def start(transport, stage=3, keys=None, **own):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    settings = config(transport, stage, optimizer=ADAMW, own=own, **keys or {})
    return zeroshard.initialize(model=twins.build(mlp), config=settings)[0]


def train(engine, steps, plain=False):
    while engine.global_steps < steps:
        batch = engine.global_steps * world_size() + rank()
        loss = mlp_loss(engine.module if plain else engine, batch)
        loss.backward() if plain else engine.backward(loss)
        engine.step()


def one_of(moments, pattern):
    found = [moment for moment in moments if re.search(pattern, moment)]
    return random.Random(pattern).choice(found)


def goes_on(transport, how, plain, part):
    """All ranks are struck at once, and start that step again."""
    train(engine := start(transport), 2, plain)
    seen = from_all_ranks(moments_of(lambda: train(engine, 3, plain)))
    train(engine, 4, plain)
    calm, moments = engine.state_dict(), [moment for moment in seen[0] if moment in seen[1]]
    some = [one_of(moments, pattern) for pattern in DELICATE] + random.Random(how).sample(
        moments, 8
    )
    gc.freeze()
    for moment in moments[part::20] if IS_ALL else some:
        print(moment, flush=True)
        train(engine := start(transport), 2, plain)
        try:
            with struck_at(moment, STRIKES[how]):
                train(engine, 3, plain)
        except (KeyboardInterrupt, Mishap) as error:
            kept = error  # as a notebook keeps it, with all its frames
        else:
            assert how == "raise", "Python drops an exception in a finalizer, but ours is held"
        try:
            engine.zero_grad()
            train(engine, 4, plain)
            twins.assert_same_bits(engine.state_dict(), calm)
        except RuntimeError as error:
            assert how == "raise" and USE_IS_LOST in str(error), error
        engine = kept = None  # noqa: F841
        gc.collect()
        assert torch.is_grad_enabled()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        with torch.autograd.graph.disable_saved_tensors_hooks("ours are still there"):
            pass


@pytest.mark.parametrize("how, plain", [("ctrl-c", True), ("raise", False)])
def test_a_script_that_goes_on_gets_the_same_bits_or_an_error(forks, transport, how, plain):
    for part in range(20 if IS_ALL else 1):
        codes, said = forks.run(2, goes_on, transport, how, plain, part)
        assert codes == [0, 0], [text[-3000:] for text in said]


def dies(transport, folder, how, which):
    """Rank 1 is struck in the fourth step, at a moment with this number or pattern."""
    train(engine := start(transport, rescue=folder), 2)
    moments = moments_of(lambda: train(engine, 3))
    if how is None:
        for step in (3, 4):
            train(engine, step)
            engine.save_checkpoint(folder)
        return print(len(moments))
    moment = one_of(moments, which) if isinstance(which, str) else moments[which % len(moments)]
    print(moment, flush=True)
    with struck_at(moment, STRIKES[how]) if rank() == 1 else nullcontext():
        train(engine, 4)
    if rank() == 1:
        raise Mishap
    train(engine, 5)


@pytest.mark.parametrize("how", STRIKES)
def test_a_script_that_dies_leaves_its_last_step(forks, transport, how, tmp_path):
    _, said = forks.run(2, dies, transport, calm := tmp_path / "calm", None, None)
    for nth, which in enumerate(range(int(said[1])) if IS_ALL else DELICATE[:2] + DELICATE[-1:]):
        codes, said = forks.run(2, dies, transport, folder := tmp_path / str(nth), how, which)
        assert 0 not in codes and re.search("rank 1 (raised|exited)", said[0]), said
        if (latest := folder / "latest").exists():
            twins.assert_same_bits(read(folder), read(calm, latest.read_text()))
        else:
            assert how == "raise" and "half applied" in "".join(said), said


def fails_after_the_last_round(folder):
    train(engine := start("torch", rescue=folder), 3)
    link, rounds = engine._parts.world.link, itertools.count(1)
    all_gather = link.all_gather

    def fail(*arguments):
        joined = all_gather(*arguments)
        if next(rounds) == 2:
            raise Mishap
        return joined

    engine.backward(mlp_loss(engine, rank()))
    if rank() == 1:
        link.all_gather = fail
    engine.step()
    train(engine, 5)


def test_a_step_that_only_some_ranks_finish_is_called_half_applied(forks, tmp_path):
    _, said = forks.run(2, fails_after_the_last_round, tmp_path)
    assert re.search(r"half applied: rank \d stopped after step [34]", "".join(said)), said
    assert not list(tmp_path.glob("*/*.json"))


def runs_out_of_memory_in_the_update(transport, folder):
    class Greedy(torch.optim.NAdam):
        is_short = False

        def step(self, closure=None):
            super().step(closure)
            if Greedy.is_short:
                raise torch.OutOfMemoryError("out of memory")

    model = twins.build(mlp)
    optimizer = Greedy(model.parameters())
    engine = zeroshard.initialize(model=model, optimizer=optimizer, config=config(transport))[0]
    train(engine, 1)
    Greedy.is_short = rank() == 1
    with pytest.raises(torch.OutOfMemoryError if rank() == 1 else RuntimeError):
        train(engine, 3)
    with pytest.raises(RuntimeError, match=f"rank 1 raised OutOfMemoryError.*{USE_IS_LOST}"):
        engine.save_checkpoint(folder)


def test_a_half_applied_update_cannot_be_saved(forks, transport, tmp_path):
    codes, said = forks.run(2, runs_out_of_memory_in_the_update, transport, tmp_path)
    assert codes == [0, 0] and not list(tmp_path.iterdir()), said


@contextmanager
def cut_short(engine, error, in_backward):
    def fail(*_):
        raise error

    def hook(module, args, output):
        output.register_hook(fail) if in_backward else fail()

    with engine.module[1].register_forward_hook(hook), pytest.raises(error):
        yield


@pytest.mark.parametrize("plain, error", [(False, Mishap), (True, KeyboardInterrupt)])
@on_ranks(2)
def test_a_save_has_no_part_of_a_backward_that_was_cut_short(transport, plain, error, tmp_path):
    train(calm := start(transport), 3)
    train(engine := start(transport), 2)
    with cut_short(engine, error, in_backward=True):
        train(engine, 3, plain)
    engine.save_checkpoint(tmp_path)
    (engine := start(transport)).load_checkpoint(tmp_path)
    train(engine, 3)
    twins.assert_same_bits(engine.state_dict(), calm.state_dict())


@on_ranks(2)
def test_zero_grad_drops_a_window_with_a_backward_that_was_cut_short(transport):
    for stage, (error, struck) in itertools.product(
        (1, 3), [(Mishap, [1]), (KeyboardInterrupt, [0, 1])]
    ):
        calm, engine = (start(transport, stage, {"gradient_accumulation_steps": 3}) for _ in "ab")
        train(calm, 2)
        engine.backward(mlp_loss(engine, 8))
        engine.step()
        with cut_short(engine, error, in_backward=True) if rank() in struck else nullcontext():
            engine.backward(mlp_loss(engine, 9))
        engine.zero_grad()
        train(engine, 2)
        twins.assert_same_bits(engine.state_dict(), calm.state_dict())


@on_ranks(2)
def test_zero_grad_does_so_when_the_script_sets_the_boundary(transport):
    train(calm := start(transport), 2)
    (engine := start(transport)).set_gradient_accumulation_boundary(False)
    with cut_short(engine, KeyboardInterrupt, in_backward=True):
        engine.backward(mlp_loss(engine, 9))
    engine.zero_grad()
    engine.set_gradient_accumulation_boundary(True)
    train(engine, 2)
    twins.assert_same_bits(engine.state_dict(), calm.state_dict())


@on_ranks(2)
def test_a_forward_that_was_cut_short_leaves_autocast_as_it_was(transport):
    def block(is_own):
        return torch.autocast("cpu", torch.bfloat16) if is_own else nullcontext()

    keys = {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}
    train(calm := start(transport, keys=keys), 1)
    for first, second, is_direct in itertools.product((False, True), repeat=3):
        engine = start(transport, keys=keys)
        with cut_short(engine, KeyboardInterrupt, in_backward=False), block(first):
            mlp_loss(engine.module, 9)
        with block(second):
            loss = mlp_loss(engine.module if is_direct else engine, rank())
        engine.backward(loss)
        assert not torch.is_autocast_enabled("cpu")
        assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)
        engine.step()
        twins.assert_same_bits(engine.state_dict(), calm.state_dict())


@on_ranks(2)
def test_a_forward_that_was_cut_short_does_not_end_an_earlier_ones_backward(transport):
    def collective(module, args, output):
        output.register_hook(lambda _: torch.distributed.all_reduce(torch.ones(1)))

    train(calm := start(transport), 1)
    engine = start(transport)
    with engine.module[1].register_forward_hook(collective):
        loss = mlp_loss(engine.module, rank())
    with cut_short(engine, KeyboardInterrupt, in_backward=False):
        mlp_loss(engine.module, 9)
    torch.autograd.backward(loss)
    engine.step()
    twins.assert_same_bits(engine.state_dict(), calm.state_dict())


@on_ranks(2)
def test_ctrl_c_waits_for_a_whole_load(transport, tmp_path):
    train(calm := start(transport), 2)
    calm.save_checkpoint(tmp_path)
    moments = moments_of(lambda: calm.load_checkpoint(tmp_path))
    train(calm, 3)
    engine = start(transport)
    engine.optimizer.param_groups[0]["lr"] = 1.0
    moment = [each for each in moments if each.startswith("run@")][-1]
    with pytest.raises(KeyboardInterrupt), struck_at(moment, press_ctrl_c):
        engine.load_checkpoint(tmp_path)
    train(engine, 3)
    twins.assert_same_bits(engine.state_dict(), calm.state_dict())


def has_handlers_of_its_own():
    heard, engine = [], start("torch")
    signal.signal(signal.SIGINT, lambda *_: heard.append("first"))

    def in_a_step(work):
        with engine.optimizer.register_step_pre_hook(lambda *_: work() and None):
            train(engine, engine.global_steps + 1)

    def chain():
        previous = signal.signal(signal.SIGINT, lambda *a: (heard.append("second"), previous(*a)))

    def fork():
        if not (child := os.fork()):
            press_ctrl_c()
            os._exit(len(heard))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1

    in_a_step(fork)
    in_a_step(lambda: (press_ctrl_c(), press_ctrl_c()))
    in_a_step(chain)
    with tempfile.TemporaryFile("w+") as file:
        faulthandler.register(signal.SIGINT, file, chain=True)
        in_a_step(press_ctrl_c)
        file.seek(0)
        assert heard == ["first", "first", "second", "first"] and "in_a_step" in file.read()


def test_the_scripts_handlers_hear_every_press(forks):
    codes, said = forks.run(1, has_handlers_of_its_own)
    assert codes == [0], said


def is_stuck_in_a_step(transport, presses):
    """Rank 0 is pressed before it waits for rank 1, or twice while it sleeps itself."""

    def hook(*_):
        if rank() == 0:
            press_ctrl_c()
        if rank() == 0 and presses == 2:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        if rank() == 2 - presses:
            time.sleep(3)
            os._exit(0 if rank() else 1)

    train(engine := start(transport), 1)
    engine.optimizer.register_step_pre_hook(hook)
    with pytest.raises(RuntimeError if rank() else KeyboardInterrupt):
        began = time.monotonic()
        train(engine, 2)
    assert rank() or time.monotonic() - began < 2.5


@pytest.mark.parametrize("presses", [1, 2])
def test_a_long_wait_or_a_second_press_lets_ctrl_c_through(forks, transport, presses):
    codes, said = forks.run(2, is_stuck_in_a_step, transport, presses)
    assert codes == [0, 0], said


@on_ranks(1)
def test_the_engines_own_tensors_are_plain_and_the_callers_modes_come_back():
    from torch.utils.flop_counter import FlopCounterMode

    from zeroshard._bridge.tensors import PlainTensors

    ones = torch.ones(2, 2)
    with torch.inference_mode(), FlopCounterMode(display=False) as counter:
        with PlainTensors():
            assert not (ones @ ones).is_inference() and not torch.is_grad_enabled()
        assert counter.get_total_flops() == 0
        assert (ones @ ones).is_inference() and counter.get_total_flops() == 16
