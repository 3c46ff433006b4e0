"""Connects the ranks, and carries out the engine's requests on the calling thread."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, ClassVar, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _core
from .._bridge.log import logger
from .._bridge.tensors import PlainTensors, export, view
from .._core import Cause, Request
from . import ctrl_c, endings
from .collectives import before_collectives
from .link import Failure, Link
from .presence import machine

T = TypeVar("T")
_UNTIMED = nullcontext()


class Handler(Protocol):
    def carry_out(self, request: Request) -> Tensor | None:
        """Does one of an engine's requests, and returns its answer if it has one."""


class World:
    """One rank's connection to the others. It serves all engines with the same transport."""

    # For each process group, its worlds by whether they share memory. The one joined last is last.
    _known: ClassVar[weakref.WeakKeyDictionary[dist.ProcessGroup, dict[bool, "World"]]] = (
        weakref.WeakKeyDictionary()
    )

    @classmethod
    def join(
        cls, group: dist.ProcessGroup, transport: str, seconds: float, facts: dict[str, str]
    ) -> "World":
        """The world for a new engine, once the ranks have found their ``facts`` to be the same.

        ``transport`` is ``shm``, ``torch``, or ``auto`` for ``shm`` wherever it works.
        """
        before = list(cls._known.get(group, {}).values())
        if not before or any(w.core.has_failed() for w in before) or before[0].link.has_failed():
            # Ranks may take long to start, whatever they then allow each other for a step.
            link = Link(group, before[0].link.number + 1 if before else 0, max(seconds, 600))
            cls._known[group] = {False: cls(link, None)}
            before_collectives(group, lambda own, seconds: cls.current(own)._serve(seconds))
        worlds, current = cls._known[group], cls.current(group)
        lines = [f"{key}={value}" for key, value in (facts | {"transport": transport}).items()]
        if difference := current.run(current.core.first_difference("initialize", lines)):
            (key, _, first), (_, _, theirs) = (line.partition("=") for line in difference[1])
            raise _core.RanksError(
                f"the ranks have different {key}: rank 0 has {first}, but rank {difference[0]} has "
                f"{theirs}; pass one model and config on all ranks"
            )
        shared = transport != "torch" and len(set(current.share("initialize", machine()))) == 1
        if transport == "shm" and not shared:
            raise ValueError(
                'zeroshard.transport is "shm", but the ranks are on several machines; '
                'set it to "auto"'
            )
        if shared not in worlds:
            worlds[shared] = cls(
                current.link, current.share("initialize", _core.World.new_key())[0]
            )
        worlds[shared] = worlds.pop(shared)
        return worlds[shared]

    @classmethod
    def current(cls, group: dist.ProcessGroup) -> "World":
        """Where ranks meet for what has no engine yet, since that is where a stray call will be."""
        return next(reversed(cls._known[group].values()))

    def __init__(self, link: Link, key: str | None) -> None:
        """With a ``key``, the ranks share memory."""
        self.link, self.shared = link, key is not None
        self.rank, self.size = link.group.rank(), link.group.size()
        self._handlers: dict[int, Handler] = {}
        # Engines that are gone, but whose handlers the other ranks may still count on.
        self._dropped: set[int] = set()
        self._running = 0
        # The model's device, while `wall_clock_breakdown` is on.
        self.timed_device: torch.device | None = None
        _core.set_threads(torch.get_num_threads())
        if key is None:
            self.core = _core.World.over_torch(self.rank, self.size, link.seconds)
        else:
            self.core = _core.World.over_shm(
                key, self.rank, link.presence.processes(), link.seconds
            )
        self._rescuers: list[weakref.WeakMethod[Callable[[bool], str | None]]] = []
        self._is_rescuing = False
        # For each kind of pass of each engine: what ends one that an exception has cut short.
        self.pass_enders = weakref.WeakKeyDictionary[
            object, weakref.WeakMethod[Callable[[], None]]
        ]()
        if self.size > 1:
            endings.watch(self)

    def on_failure(self, rescuer: Callable[[bool], str | None]) -> None:
        """The method ``rescuer`` saves what it can, and says what came of that."""
        self._rescuers.append(weakref.WeakMethod(rescuer))
        endings.watch(self)
        endings.rescue_at_the_end()

    def rescuers(self) -> list[Callable[[bool], str | None]]:
        return [rescuer for weak in self._rescuers if (rescuer := weak()) is not None]

    def rescue(self, if_cut_short: bool = False) -> list[str]:
        if self._is_rescuing or self.is_busy():
            return []
        with endings.in_one_piece():
            self._is_rescuing = True
            try:
                return [said for rescuer in self.rescuers() if (said := rescuer(if_cut_short))]
            finally:
                self._is_rescuing = False

    def is_busy(self) -> bool:
        return self._running > 0 or self.core.is_busy()

    def abort(self, what: str) -> None:
        """Tells the other ranks ``what`` this one did, which ends the job."""
        self.run(self.core.abort(f"rank {self.rank} {what}"))

    def attach(self, engine: _core.Engine, number: int, handler: Handler) -> None:
        """Gives ``handler`` the requests of ``engine``, which it must not keep alive."""
        self._handlers[number] = handler
        weakref.finalize(engine, self._free, number).atexit = False

    def _free(self, *numbers: int) -> None:
        self._dropped.update(numbers)
        for number in list(self._dropped):
            if not (self._running or self.core.needs(number)):
                self._dropped.discard(number)
                self._handlers.pop(number, None)

    def run(self, task: "_core.Task[T]") -> T:
        """Makes a call, and carries out its requests until it has a result."""
        try:
            return ctrl_c.held_during(self._carry_through, task)
        except _core.RanksError as error:
            self._note_rescue(error)
            raise
        finally:
            if endings.pending is not None:
                endings.run_pending()

    def _note_rescue(self, error: Exception) -> None:
        if self.core.has_failed():
            error.args = ("; ".join([str(error), *self.rescue()]),)

    def _carry_through(self, task: "_core.Task[T]") -> T:
        is_done, exported = False, None
        self._running += 1
        try:
            while not is_done:
                requests, is_done, result, error = task.resume(exported)
                if requests:
                    with PlainTensors():
                        for engine, request in requests:
                            handler = self if engine is None else self._handlers[engine]
                            answer = handler.carry_out(request)
                        exported = None if answer is None else export(answer)
        except BaseException as failure:
            if task.cancel():
                self.give_up(failure, "a call of the engine")
            raise
        finally:
            self._running -= 1
            if self._dropped:
                self._free()
        if error is not None:
            raise error
        return result

    def carry_out(self, request: Request) -> Tensor | None:
        match request:
            case Request.AllGather(part, seconds):
                return self.link.all_gather(view(part, torch.uint8), seconds)
            case Request.Abort(message):
                self.link.abort(message)
            case Request.Gone():
                gone = self.link.gone()
                return view(bytearray(rank in gone for rank in range(self.size)), torch.uint8)
            case Request.Log(level, message):
                logger.log(level, message)
        return None

    def give_up(self, failure: BaseException, what: str) -> None:
        """``failure`` has cut ``what`` short, so this rank can't go on, and tells the others.

        If they are its cause, this raises what it means.
        """
        own = Cause.Aborted(
            f"rank {self.rank} raised {type(failure).__name__} in the middle of {what}, so the "
            "engine is of no more use; call initialize again, and load a checkpoint"
        )
        requests, _, _, error = self.core.fail(getattr(failure, "rank_cause", own)).resume(None)
        for _, request in requests:
            self.carry_out(request)
        if isinstance(failure, Failure) and error is not None:
            raise error from None

    def _serve(self, seconds: float) -> None:
        usual = self.link.seconds
        with suppress(_core.RanksError):
            for end in filter(None, (weak() for weak in self.pass_enders.values())):
                end()
            self.run(self.core.serve_before_collective(seconds))
        self.link.seconds = usual

    def share(self, call: str, text: str) -> list[str]:
        """Gives every rank's text to every rank, once all have made ``call``."""
        return self.run(self.core.share(call, text))

    def check_rank(self, name: str, rank: int | None) -> None:
        if rank is not None and not 0 <= rank < self.size:
            raise ValueError(f"{name} is {rank}, but there are {self.size} ranks")

    def broadcast(self, tensor: Tensor, source: int) -> None:
        """Overwrites ``tensor`` with rank ``source``'s. The ranks must have met."""
        if self.size == 1 or tensor.numel() == 0 or tensor.layout != torch.strided:
            return
        dense, group = tensor.detach().contiguous(), self.link.tensor_group(tensor.device)
        try:
            self.wait(group.broadcast(dense.view(-1).view(torch.uint8), source), tensor.device)
        except Failure as failure:
            self.give_up(failure, "a broadcast")
        if not tensor.is_contiguous() and self.rank != source:
            tensor.detach()[...] = dense

    def wait(self, work: Any, device: torch.device) -> None:
        """On a GPU this makes the current stream wait, and returns at once."""
        if device.type != "cpu":
            work.wait()
            return
        with self._clocked("wait") if self.timed_device else _UNTIMED:
            self.link.wait(work)

    def timed(self, label: str, activity: str | None = None) -> AbstractContextManager[object]:
        """Names a block in ``torch.profiler``'s traces, and counts it as ``activity`` if given."""
        profiled = torch.autograd._profiler_enabled()  # type: ignore[attr-defined]
        if not (profiled or self.timed_device):
            return _UNTIMED
        stack = ExitStack()
        if profiled:
            stack.enter_context(torch.profiler.record_function(f"zeroshard::{label}"))
        if activity is not None:
            stack.enter_context(self._clocked(activity))
        elif self.timed_device is not None:
            stack.callback(torch.get_device_module(self.timed_device).synchronize)
        return stack

    @contextmanager
    def _clocked(self, activity: str) -> Iterator[None]:
        interrupted = self.core.switch(activity)
        try:
            yield
        finally:
            self.core.switch(interrupted)
