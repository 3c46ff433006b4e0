"""What a rescue needs from PyTorch: a mark after each step, and some state after the failure."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .. import _core
from .._bridge.tensors import PlainTensors
from .._checkpoint import foreign, randomness
from .._checkpoint.codec import pack
from .._params import state_dict as _state_dict
from .checkpoints import CheckpointCalls, blank_contents, hugging_face_files


class Rescuing(CheckpointCalls):
    _files: dict[str, bytes] | None = None
    # At the last mark: rank 0's buffers on a device, and some elements of the masters that the
    # script can write to unseen.
    _device_buffers: dict[str, Tensor]
    _samples: list[Tensor] | None = None
    _marked: Any = None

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
                values = {"client_state": {}, "micro_steps": self.micro_steps}
                contents = self._contents(
                    values | self._training_values(), entries, on_device=False
                )
                contents["files"] = self._files
            contents["per_rank"] = randomness.capture(parts.device)
            self._samples = parts.weights.samples()
        if parts.device.type != "cpu":
            self._marked = torch.get_device_module(parts.device).Event()
            self._marked.record()
        parts.world.run(_core.Checkpoints(parts.core).mark(contents))

    def _rescue(self) -> str | None:
        """Says what came of it."""
        if (parts := self._live) is None:
            return None
        late, has_written = blank_contents(), False
        with PlainTensors(), self._beside_collectives():
            if self._samples is not None:
                pairs = zip(self._samples, parts.weights.samples(), strict=True)
                has_written = not all(torch.equal(before, now) for before, now in pairs)
                late["buffers"] = {key: pack(v, key) for key, v in self._device_buffers.items()}
                late["optimizer"] = self._foreign_name()
                late["states"] = foreign.capture(parts.foreign) if parts.foreign else {}
            return parts.world.run(_core.Checkpoints(parts.core).rescue(late, has_written))

    def _beside_collectives(self) -> AbstractContextManager[Any]:
        """The device's own stream may be waiting for one that will never end."""
        if self._marked is None:
            return nullcontext()
        module = torch.get_device_module(self._parts.device)
        (stream := module.Stream()).wait_event(self._marked)
        return module.stream(stream)  # type: ignore[no-any-return]
