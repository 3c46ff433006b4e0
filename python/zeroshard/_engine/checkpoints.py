"""The engine's checkpoint methods."""

import atexit
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .. import _core
from .._bridge.libraries import standing_in
from .._bridge.log import logger
from .._bridge.tensors import DTYPE_NAMES
from .._checkpoint import deepspeed, deepspeed_files, foreign, plain, randomness
from .._checkpoint.codec import Packed, decode, encode, pack, unpack
from .._params import state_dict as _state_dict
from .._params.quantized import SETTINGS
from .._ranks import ctrl_c
from .training_values import TrainingValues

T = TypeVar("T")
Folder = str | os.PathLike[str]


class CheckpointCalls(TrainingValues):
    module: nn.Module
    micro_steps: int

    @ctrl_c.held
    def save_checkpoint(
        self,
        save_dir: Folder,
        tag: str | int | None = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
        *,
        async_save: bool = False,
        keep: int | None = None,
    ) -> bool:
        """Saves all training state to ``save_dir/tag``. Every rank must call it.

        Args:
            tag: The default is ``global_step{N}``.
            client_state: Numbers, strings, tensors, and lists and dicts of them. Rank 0's is saved.
            save_latest: Whether a load with no tag may pick this checkpoint.
            async_save: Returns after one copy in memory. A failure is raised by the next save, load
                or ``wait_for_checkpoint``, and otherwise fails the process at exit.
            keep: Then deletes all but this many newest checkpoints in ``save_dir``.
        """
        parts = self._parts

        def collect() -> dict[str, Any]:
            if keep is not None and keep < 1:
                raise ValueError(f"keep must be at least 1, not {keep}")
            own = {"client_state": client_state or {}, "micro_steps": self.micro_steps}
            contents = self._contents(own | self._training_values())
            contents["files"] = hugging_face_files(self.module)
            contents["per_rank"] = randomness.capture(parts.device)
            contents["optimizer"] = self._foreign_name()
            contents["states"] = foreign.capture(parts.foreign)
            return contents

        contents = self._prepare("save_checkpoint", collect)
        parts.backward.settle()
        options = {
            "tag": None if tag is None else str(tag),
            "save_latest": bool(save_latest),
            "exclude_frozen": bool(exclude_frozen_parameters),
            "async_save": bool(async_save),
            "keep": keep,
        }
        parts.world.run(_core.Checkpoints(parts.core).save(save_dir, options, contents))
        if async_save:
            _saving.add(self)
        elif standing_in():
            self._on_rank_0("save_checkpoint", lambda: plain.write_converter(Path(save_dir)))
        return True

    def wait_for_checkpoint(self) -> None:
        """Waits until an ``async_save`` is complete, or raises. Every rank must call it."""
        self._parts.world.run(_core.Checkpoints(self._parts.core).wait(False))
        _saving.discard(self)

    @ctrl_c.held
    def load_checkpoint(
        self,
        load_dir: Folder,
        tag: str | int | None = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: None = None,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        """Loads a checkpoint of any world size, stage or precision, or one of DeepSpeed's.

        Every rank must call it. Returns its path and its ``client_state``. With no tag it takes
        the newest complete one, and returns ``(None, None)`` if there is none.
        """
        parts = self._parts
        if custom_load_fn is not None:
            raise ValueError("custom_load_fn is not supported; change the model after the load")
        name = None if tag is None else str(tag)
        with_optimizer = load_optimizer_states and not load_module_only and bool(self.optimizer)

        def collect() -> tuple[dict[str, Packed], Any, dict[str, Any] | None]:
            own = _buffers(_state_dict.entries(self.module, parts.weights)).items()
            # An empty one takes the saved shape.
            likes = {key: buffer[:0] if SETTINGS in key else buffer for key, buffer in own}
            buffers = {key: pack(like, key, with_bytes=False) for key, like in likes.items()}
            if (path := deepspeed_files.find(Path(load_dir), name)) is None:
                return buffers, None, None
            other = deepspeed.Checkpoint(path, parts.world.rank, parts.world.size)
            return buffers, other.for_engine(with_optimizer), self._values_of(other)

        buffers, imported, values = self._prepare("load_checkpoint", collect)
        options = {
            "imported": imported,
            "tag": name,
            "strict": bool(load_module_strict),
            "optimizer": bool(load_optimizer_states),
            "schedule": bool(load_lr_scheduler_states),
            "module_only": bool(load_module_only),
        }
        parts.weights.sharded.release_all()
        calls = _core.Checkpoints(parts.core)
        loaded = parts.world.run(calls.load(load_dir, options, buffers, self._foreign_name()))
        if loaded is None:
            if parts.world.rank == 0:
                logger.warning(f"{load_dir} has no complete checkpoint, so nothing was loaded")
            return None, None

        path, contents, schedule_steps = loaded
        parts.backward.gradients.forget()
        if parts.core.is_window_begun():
            parts.backward.gradients.show()
        if parts.updating is not None:
            parts.updating.refresh()
        if parts.fp8 is not None:
            parts.fp8.forget()
        parts.weights.changed(list(range(len(parts.weights.params))))
        values = values or decode(contents["values"], contents["shared"])
        rest = {key: unpack(packed) for key, packed in contents["buffers"].items()}
        own = _state_dict.entries(self.module, parts.weights)
        for key, value in rest.items():
            if (
                isinstance(entry := own[key], tuple)
                and entry[0].shape != value.shape
                and SETTINGS not in key
            ):
                entry[0].resize_(value.shape)
        rest |= {key: value for key, value in values.get("extra_state", {}).items() if key in own}
        _state_dict.load_rest(self.module, rest)
        if not load_module_only:
            if load_optimizer_states:
                self._check_order(values.get("members", []))
                # Lightning restores the scheduler itself, and counts on the rates coming from here.
                keep_rates = not (load_lr_scheduler_states or standing_in())
                self._restore_groups(values.get("groups"), keep_rates)
                self._restore_foreign(contents["states"], values)
            if load_lr_scheduler_states:
                self._restore_schedulers(values, schedule_steps)
            if self.training_dataloader is not None and "loader" in values:
                self.training_dataloader.load_state_dict(values["loader"])
            self.micro_steps = values.get("micro_steps", 0)
            randomness.restore(contents["per_rank"], parts.device)
        return os.fspath(path), values.get("client_state", {})

    def save_16bit_model(
        self,
        save_dir: Folder,
        save_filename: str | None = None,
        exclude_frozen_parameters: bool = False,
        *,
        dtype: torch.dtype | None = None,
    ) -> bool:
        """Writes ``model.safetensors`` and a Hugging Face model's config. Every rank must call it.

        ``dtype`` is the config's precision by default. A DeepSpeed job gets the file that it names,
        or else ``pytorch_model.bin``.
        """
        parts = self._parts
        if standing_in() and save_filename != "model.safetensors" and dtype is None:
            state = self._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters)
            path = Path(save_dir, save_filename or "pytorch_model.bin")
            self._on_rank_0("save_16bit_model", lambda: plain.write_state_dict(state, path))
            return True

        def collect() -> dict[str, Any]:
            if dtype is not None and dtype not in DTYPE_NAMES:
                raise ValueError(f"dtype must be float32, bfloat16 or float16, not {dtype}")
            contents = self._contents({}) | {"files": hugging_face_files(self.module)}
            if exclude_frozen_parameters:
                frozen = {n for n, p in self.module.named_parameters() if not p.requires_grad}
                contents["keys"] = [key for key in contents["keys"] if key[1] not in frozen]
            return contents

        contents = self._prepare("save_16bit_model", collect)
        if save_filename not in (None, "model.safetensors") and parts.world.rank == 0:
            logger.warning(f"the weights go to model.safetensors, not to {save_filename}")
        name = parts.settings["precision"] if dtype is None else DTYPE_NAMES[dtype]
        parts.world.run(_core.Checkpoints(parts.core).save_model(save_dir, name, contents))
        return True

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> Any:
        """DeepSpeed's name for the state dict in the compute dtype, on rank 0 only."""
        named = dict(self.module.named_parameters(remove_duplicate=False))
        keep = self.global_rank == 0
        frozen = {n for n, p in named.items() if exclude_frozen_parameters and not p.requires_grad}
        dtypes = {name: param.dtype for name, param in named.items()}
        state = _state_dict.gather(self.module, self._parts.weights, keep, frozen, dtypes)
        return state if keep else None

    def _on_rank_0(self, call: str, write: Callable[[], None]) -> None:
        """It ends, or fails, on all ranks."""
        problem = None
        try:
            if self.global_rank == 0:
                write()
        except (OSError, RuntimeError, ImportError) as error:
            problem = f"{call} failed: {error}"
        self._parts.world.run(self._parts.core.meet(call, problem))

    def _prepare(self, call: str, collect: Callable[[], T]) -> T:
        """Meets the other ranks, so that what only this one can't store fails on all."""
        parts, problem = self._parts, None
        parts.sync()
        try:
            result = collect()
        except (ValueError, OSError) as error:
            problem = str(error)
        parts.world.run(parts.core.meet(call, problem))
        self.wait_for_checkpoint()
        return result

    def _foreign_name(self) -> str | None:
        return next((each.name for each in self._parts.foreign), None)

    def _contents(
        self, values: dict[str, Any], entries: dict[str, Any] | None = None, on_device: bool = True
    ) -> dict[str, Any]:
        """The model's part of a checkpoint, maybe without buffers ``on_device``, and ``values``."""
        weights, keys, extra_state = self._parts.weights, [], {}
        entries = entries or _state_dict.entries(self.module, weights)
        for key, entry in entries.items():
            if isinstance(entry, int) or isinstance(entry[0], Tensor):
                keys.append((key, weights.names[entry] if isinstance(entry, int) else key))
            else:
                extra_state[key] = entry[0]
        shared: dict[str, Packed] = {}
        values = values | {"extra_state": extra_state}
        encoded = {name: encode(value, name, shared) for name, value in values.items()}
        buffers = {k: pack(v, k) for k, v in _buffers(entries).items() if on_device or v.is_cpu}
        own = {"keys": keys, "buffers": buffers, "shared": shared, "values": encoded}
        return blank_contents() | own


def blank_contents() -> dict[str, Any]:
    """The fields are those of ``Extras`` in Rust."""
    maps = ("buffers", "shared", "per_rank", "values", "states", "files")
    return {"keys": [], "optimizer": None} | {name: {} for name in maps}


def _buffers(entries: dict[str, Any]) -> dict[str, Tensor]:
    own = {key: entry[0] for key, entry in entries.items() if not isinstance(entry, int)}
    return {key: value for key, value in own.items() if isinstance(value, Tensor)}


def hugging_face_files(model: nn.Module) -> dict[str, bytes]:
    files = {}
    for name in ("config", "generation_config"):
        if hasattr(config := getattr(model, name, None), "to_json_string"):
            document = json.loads(config.to_json_string())  # type: ignore[union-attr]
            if name == "config" and not document.get("architectures"):
                document["architectures"] = [type(model).__name__]
            files[f"{name}.json"] = json.dumps(document, indent=2).encode()
    return files


# Engines that are saving in the background. They are kept until their outcome has been heard.
_saving: set[CheckpointCalls] = set()


@atexit.register
def _finish_saving() -> None:
    for engine in _saving:
        try:
            engine._parts.world.run(_core.Checkpoints(engine._parts.core).wait(True))
        except (RuntimeError, OSError) as error:
            print(f"zeroshard: the last save failed: {error}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)  # an exception here would leave the exit code at 0
