"""The binding in crates/zeroshard-py. A call that gives a ``_Reply`` is run by ``World.run``."""

from dataclasses import dataclass
from os import PathLike
from typing import Any, Generic, TypeAlias, TypeVar, final

_T = TypeVar("_T")
_Path: TypeAlias = str | PathLike[str]
_Dict: TypeAlias = dict[str, Any]
_Capsule: TypeAlias = object
_Outline: TypeAlias = tuple[str, list[int] | None]
_Reply: TypeAlias = tuple[list[tuple[int | None, Request]], Task[_T] | None, _T, Exception | None]

ALIGN: int

class RanksError(RuntimeError): ...

def fit(
    own: list[_Outline], given: list[_Outline], strict: bool
) -> tuple[list[str], list[str], str | None]: ...
def fp8_cast(tensor: _Capsule, e5m2: bool, scale: float | None) -> tuple[Buffer, float, float]: ...
def fp8_widen(bytes: _Capsule, e5m2: bool) -> Buffer: ...
def main(args: list[str]) -> int: ...
def checksum(values: _Capsule) -> int: ...
def set_threads(threads: int) -> None: ...
def stored_tensors(path: _Path) -> _Dict: ...

class Request:
    @dataclass
    class Log(Request):
        level: int
        message: str

    @dataclass
    class AllGather(Request):
        part: Buffer
        seconds: float

    @dataclass
    class Abort(Request):
        message: str

    @dataclass
    class Gather(Request):
        gather: int
        bucket: int
        scales: list[float] | None
        keep: bool

    @dataclass
    class Gathered(Request):
        gather: int
        bucket: int
        buffer: Buffer

    @dataclass
    class Expose(Request):
        gather: int

    @dataclass
    class Release(Request):
        gather: int

    @dataclass
    class Hold(Request):
        param: int
        factor: float
        fresh: bool

    @dataclass
    class Discard(Request):
        param: int

    @dataclass
    class Reduce(Request):
        bucket: int
        sums: list[tuple[int, bool]]
        own: list[int]
        factor: float
        held: bool
        is_last: bool
        measure: bool

    @dataclass
    class SumGroups(Request): ...

    @dataclass
    class FreeGradients(Request): ...

    @dataclass
    class Upload(Request):
        bucket: int

    @dataclass
    class GatherMasters(Request):
        bucket: int
        dtype: str
        shard: Buffer | None
        keep: bool

    @dataclass
    class FinishReduces(Request): ...

    @dataclass
    class Activate(Request):
        bucket: int

    @dataclass
    class Measure(Request):
        params: list[int]

    @dataclass
    class Norms(Request):
        params: list[int]
        order: float

    @dataclass
    class LambMoments(Request):
        batches: list[_Dict]

    @dataclass
    class Update(Request):
        batches: list[_Dict]
        foreign: list[int]

    @dataclass
    class Publish(Request):
        buckets: list[int]

    @dataclass
    class Amaxes(Request):
        params: list[int]

    @dataclass
    class Read(Request):
        param: int
        name: str

    @dataclass
    class ReadReplica(Request):
        param: int

    @dataclass
    class ReadForeign(Request):
        param: int
        name: str | None

    @dataclass
    class Write(Request):
        param: int
        name: str
        dtype: str
        values: Buffer

class Cause:
    @dataclass
    class Exited(Cause):
        ranks: list[int]

    @dataclass
    class Late(Cause):
        ranks: list[int]
        seconds: float

    @dataclass
    class Aborted(Cause):
        message: str

    @dataclass
    class Failed(Cause):
        message: str

@final
class Buffer:
    @property
    def address(self) -> int: ...
    @property
    def size(self) -> int: ...

@final
class Disk:
    def read(self, start: int, size: int) -> Buffer: ...
    def write(self, start: int, values: _Capsule) -> None: ...

@final
class Meter:
    def __new__(cls, task: str, rank: int, total: int) -> Meter: ...
    def add(self, bytes: int) -> None: ...

@final
class Task(Generic[_T]):
    def resume(self, answer: _Capsule) -> _Reply[_T]: ...
    def cancel(self) -> None: ...

@final
class Config:
    @staticmethod
    def from_file(path: _Path) -> Config: ...
    @staticmethod
    def from_text(text: str) -> Config: ...
    def for_trainer(self, arguments: _Dict) -> Config: ...
    def document(self) -> _Dict: ...
    def settings(self) -> _Dict: ...
    def batch(self, ranks: int) -> tuple[int | None, int]: ...
    def rates(
        self, applied: int, base_lrs: list[float]
    ) -> list[tuple[float, list[float] | None]]: ...

@final
class World:
    @staticmethod
    def new_key() -> str: ...
    @staticmethod
    def over_shm(key: str, rank: int, size: int, seconds: float) -> World: ...
    @staticmethod
    def over_torch(rank: int, size: int, seconds: float) -> World: ...
    def engine(
        self,
        config: Config,
        params: list[Any],
        updaters: list[_Dict],
        headroom: tuple[int | None, int],
        /,
    ) -> _Reply[Engine]: ...
    def share(self, call: str, text: str) -> _Reply[list[str]]: ...
    def first_difference(
        self, call: str, lines: list[str]
    ) -> _Reply[tuple[int, list[str]] | None]: ...
    def serve_before_collective(self, seconds: float) -> _Reply[None]: ...
    def needs(self, engine: int) -> bool: ...
    def switch(self, activity: str) -> str: ...
    def abort(self, message: str) -> _Reply[None]: ...
    def fail(self, cause: Cause) -> _Reply[None]: ...

@final
class Engine:
    def layout(self) -> tuple[int, _Dict]: ...
    def summary(self, optimizer: str | None, schedule: str | None) -> str: ...
    def progress(self) -> tuple[int, int, float, bool]: ...
    def memory_report(self) -> dict[str, int]: ...
    def stored(self, bucket: int, name: str) -> Buffer | Disk: ...
    def set_updaters(self, updaters: list[_Dict]) -> None: ...
    def set_groups(self, groups: list[int | None]) -> None: ...
    def set_fingerprints(self, checksums: list[tuple[int, int]]) -> None: ...
    def check_replicas(self, call: str) -> _Reply[None]: ...
    def set_boundary(self, is_boundary: bool) -> None: ...
    def begin_forward(self) -> _Reply[None]: ...
    def end_forward(self, keep: bool) -> _Reply[None]: ...
    def begin_backward(
        self, weight: float | None, divided: bool, scale: float, noticed: bool
    ) -> _Reply[None]: ...
    def is_in_backward(self) -> bool: ...
    def end_backward(self) -> _Reply[None]: ...
    def abandon(self) -> _Reply[None]: ...
    def use(self, gathers: list[int]) -> _Reply[None]: ...
    def pin(self, gathers: list[int], pinned: bool) -> _Reply[None]: ...
    def release_all(self) -> _Reply[None]: ...
    def gradient(self, param: int, values: _Capsule) -> _Reply[None]: ...
    def clear_spent(self) -> None: ...
    def with_gradients(self) -> list[int]: ...
    def grad_norms(self, order: float) -> _Reply[dict[int, float]]: ...
    def read_grad(self, param: int) -> _Reply[Buffer]: ...
    def edit_grads(self, params: list[int], edit: str | dict[str, float]) -> None: ...
    def write_grad(self, param: int, whole: _Capsule) -> _Reply[None]: ...
    def moments(self) -> list[tuple[int, list[str]]]: ...
    def read_moment(self, param: int, name: str) -> _Reply[Buffer]: ...
    def write_moment(self, param: int, name: str, whole: _Capsule) -> _Reply[None]: ...
    def read_foreign(self, param: int, name: str | None) -> _Reply[list[bytes]]: ...
    def check_foreign_write(self, param: int, hash: int) -> _Reply[None]: ...
    def set_counts(self, counts: list[tuple[int, int | None]]) -> _Reply[None]: ...
    def zero_grad(self) -> _Reply[bool]: ...
    def begin_step(
        self, joined: bool, losses: list[tuple[float, float | None, bool]]
    ) -> _Reply[tuple[list[int], float, list[_Dict]] | None]: ...
    def update(self) -> _Reply[None]: ...
    def finish_step(self) -> _Reply[tuple[float, str | None]]: ...
    def meet(self, call: str, problem: str | None) -> _Reply[None]: ...
    def write_piece(self, param: int, piece: _Capsule) -> _Reply[None]: ...
    def open_masters(self, call: str) -> _Reply[None]: ...
    def publish(self, call: str, params: list[int]) -> _Reply[None]: ...
    def adopt(self, param: int, whole: _Capsule) -> _Reply[bool]: ...
    def adopt_together(self, writes: list[tuple[int, _Capsule]]) -> _Reply[bool]: ...
    def read_masters(
        self, call: str, params: list[int], dtype: str, keep: bool
    ) -> _Reply[dict[int, Buffer]]: ...
    def local_state(self, param: int) -> _Reply[dict[str, Buffer]]: ...

@final
class Checkpoints:
    def __new__(cls, engine: Engine) -> Checkpoints: ...
    def save(self, folder: _Path, save: _Dict, contents: _Dict) -> _Reply[_Path]: ...
    def load(
        self, folder: _Path, load: _Dict, buffers: _Dict, optimizer: str | None
    ) -> _Reply[tuple[PathLike[str], _Dict, int] | None]: ...
    def save_model(self, folder: _Path, dtype: str, contents: _Dict) -> _Reply[None]: ...
    def wait(self, alone: bool) -> _Reply[None]: ...

@final
class Fp8Scales:
    @staticmethod
    def of(engine: Engine) -> Fp8Scales: ...
    @staticmethod
    def alone(config: Config) -> Fp8Scales: ...
    def table(self) -> list[list[float]]: ...
    def history(self, param: int) -> list[list[float]]: ...
    def observe(self, amaxes: list[list[float]]) -> None: ...
    def advance(self) -> None: ...
