"""What a rescue needs from PyTorch: a mark after each step, and some state after the failure."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .. import _core
from .._bridge.tensors import PlainTensors
from .._checkpoint import foreign, randomness
from .._checkpoint.codec import encode, pack
from .._params import state_dict as _state_dict
from .checkpoints import CheckpointCalls, blank_contents, hugging_face_files


class Rescuing(CheckpointCalls):
    _files: dict[str, bytes] | None = None
    # At the last step: rank 0's buffers on a device, and some elements of the masters that the
    # script can write to unseen.
    _device_buffers: dict[str, Tensor]
    _samples: list[Tensor] | None = None
    _marked: Any = None
    # Until the next forward: the rates and schedules as that step left them.
    _open_mark: str | None = None
    # Whether the script changed those after the step before, as when it steps a scheduler itself.
    _script_follows = False
    _is_in_step = False

    def _mark_step(self) -> None:
        """It doesn't wait for the device."""
        parts, contents, self._device_buffers = self._parts, blank_contents(), {}
        with PlainTensors():
            if parts.world.rank == 0:
                entries = _state_dict.entries(self.module, parts.weights)
                self._device_buffers = {
                    key: entry[0].detach().clone()
                    for key, entry in entries.items()
                    if not isinstance(entry, int) and not getattr(entry[0], "is_cpu", True)
                }
                if self._files is None:
                    self._files = hugging_face_files(self.module)
                own = {"client_state": {}, "micro_steps": self.micro_steps}
                contents = self._contents(own | self._loader_values(), entries, on_device=False)
                contents["files"] = self._files
            contents["per_rank"] = randomness.capture(parts.device)
            self._samples = parts.weights.samples()
        if parts.device.type != "cpu":
            self._marked = torch.get_device_module(parts.device).Event()
            self._marked.record()
        self._is_in_step, self._shared_names = False, list(contents["shared"])
        self._open_mark = repr(self._optimizer_values())
        parts.world.run(_core.Checkpoints(parts.core).begin_mark(contents))
        if not self._script_follows:
            self._complete_mark()

    def _complete_mark(self) -> None:
        parts, contents = self._parts, blank_contents()
        values = self._optimizer_values() if parts.world.rank == 0 else {}
        # Tensors are numbered by the count so far, and must not take the names of the mark's.
        shared: dict[str, Any] = dict.fromkeys(self._shared_names)
        with PlainTensors():
            contents["values"] = {key: encode(value, key, shared) for key, value in values.items()}
        contents["shared"] = {name: packed for name, packed in shared.items() if packed}
        parts.world.run(_core.Checkpoints(parts.core).mark(contents))

    def _close_mark(self, has_failed: bool = False) -> None:
        """The script has gone on from the last step, unless it ``has_failed`` before."""
        if self._open_mark is None:
            return
        before, now, self._open_mark = self._open_mark, repr(self._optimizer_values()), None
        if now != before or (self._script_follows and not has_failed):
            self._complete_mark()
        self._script_follows = now != before

    def _before_forward(self) -> None:
        self._is_in_step |= self.module.training and torch.is_grad_enabled()
        self._close_mark()

    def _rescue(self, if_cut_short: bool = False) -> str | None:
        """Says what came of it. It may be wanted only if a step was begun and left."""
        if (parts := self._live) is None or (if_cut_short and not self._is_in_step):
            return None
        self._close_mark(has_failed=True)
        late, has_written = blank_contents(), False
        with PlainTensors(), self._beside_collectives():
            if self._samples is not None:
                pairs = zip(self._samples, parts.weights.samples(), strict=True)
                has_written = not all(torch.equal(before, now) for before, now in pairs)
                late["buffers"] = {key: pack(v, key) for key, v in self._device_buffers.items()}
                late["optimizer"] = self._foreign_name()
                late["states"] = foreign.capture(parts.foreign)
            return parts.world.run(_core.Checkpoints(parts.core).rescue(late, has_written))

    def _beside_collectives(self) -> AbstractContextManager[Any]:
        """The device's own stream may be waiting for one that will never end."""
        if self._marked is None:
            return nullcontext()
        module = torch.get_device_module(self._parts.device)
        (stream := module.Stream()).wait_event(self._marked)
        return module.stream(stream)  # type: ignore[no-any-return]
