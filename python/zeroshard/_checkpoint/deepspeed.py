"""Where a checkpoint of DeepSpeed's has each weight and moment, and what else it says."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._bridge.tensors import DTYPE_NAMES, export
from . import deepspeed_files as files
from .codec import pack

# The rest of a model file's keys are the client's state.
_OWN_KEYS = """module buffer_names optimizer param_shapes frozen_param_shapes shared_params
    frozen_param_fragments lr_scheduler data_sampler random_ltd sparse_tensor_module_names
    skipped_steps global_steps global_samples dp_world_size mp_world_size ds_config ds_version
    checkpoint_parallel_dimensions universal_checkpoint_info""".split()  # noqa: SIM905
_RULES = {
    ("exp_avg", "exp_avg_sq"): "Adam",
    ("exp_avg",): "Lion",
    ("momentum_buffer",): "SGD",
    ("sum",): "Adagrad",
}


@dataclass
class Param:
    """Each tensor is a list of flat parts."""

    shape: list[int]
    weight: list[Tensor]
    moments: dict[str, list[Tensor]] = field(default_factory=dict)
    updates: int = 0
    group: dict[str, Any] | None = None


class Checkpoint:
    """Opening it reads no weights. It raises ``ValueError`` for one that can't be loaded."""

    def __init__(self, path: Path, rank: int = 0, ranks: int = 1) -> None:
        self.path = path
        models = files.by_rank(path, "*_model_states.pt")
        optimizers = files.by_rank(path, "*_optim_states.pt")
        if other := next((f for f in models + optimizers if not _is_data_parallel(f.name)), None):
            raise ValueError(
                f"{other} is from a job with tensor, pipeline or expert parallelism; merge its "
                "weights with that job's own tools, and start from those"
            )
        for file in (models + optimizers)[rank::ranks]:
            files.verify(file)
        self._models, loaded = list(map(files.load, models)), list(map(files.load, optimizers))
        self.params: dict[str, Param] = {}
        try:
            self._model = self._models[0]
            self._optimizers = [each["optimizer_state_dict"] for each in loaded]
            self._first: dict[str, Any] = next(iter(self._optimizers), {})
            self._read()
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            raise ValueError(
                f"{path} is laid out in a way that zeroshard doesn't know ({error!r}); convert it "
                "with its zero_to_fp32.py, and start from those weights"
            ) from None

    def _read(self) -> None:
        config = self._model.get("ds_config") or {}
        self.stage = int((config.get("zero_optimization") or {}).get("stage", 0))
        counts = self._first.get("partition_count", self._model["dp_world_size"] * (self.stage > 0))
        expected = max(counts) if isinstance(counts, list) else counts
        is_cut = "fp32_flat_groups" in self._first
        if (len(self._optimizers), len(self._models)) != (expected, expected if is_cut else 1):
            raise files.damaged(self.path, f"it doesn't have the files of {expected} ranks")
        if is_cut:
            self._read_stage_3()
        elif self._optimizers:
            self._read_flat_groups()
        self.ties: dict[str, str] = dict(self._model.get("shared_params") or {})
        self.buffers: dict[str, Tensor] = {}
        self.extra_state: dict[str, Any] = {}
        for name, value in self._model["module"].items():
            if not isinstance(value, Tensor):
                self.extra_state[name] = value
            elif name in self._model["buffer_names"] or value.dtype not in DTYPE_NAMES:
                self.buffers[name] = value
            elif not (is_cut or name in self.params or self.ties.get(name) in self.params):
                self.params[name] = Param(list(value.shape), [value.reshape(-1)])

    def _read_flat_groups(self) -> None:
        """Stages 1 and 2: a group's parameters lie end to end, and that is cut evenly."""
        gaps = self._first.get("param_alignment_paddings")
        for index, shapes in enumerate(self._model["param_shapes"]):
            flats = [
                self._flat(
                    own["single_partition_of_fp32_groups"], own["base_optimizer_state"], index
                )
                for own in self._optimizers
            ]
            start = 0
            for nth, (name, shape) in enumerate(shapes.items()):
                stop = start + prod(shape)
                parts = {key: list(_span([f[key] for f in flats], start, stop)) for key in flats[0]}
                self._add(name, shape, parts, self._first["base_optimizer_state"], index)
                start = stop + (gaps[index][nth] if gaps else 0)

    def _read_stage_3(self) -> None:
        """Each parameter is cut by itself, and a rank's padded pieces lie end to end."""
        ranks, index, start = len(self._optimizers), 0, 0
        for name, shape in (p for shapes in self._model["param_shapes"] for p in shapes.items()):
            size = -(-prod(shape) // ranks)
            while size and start >= self._first["fp32_flat_groups"][index].numel():
                index, start = index + 1, 0
            flats = [
                self._flat(own["fp32_flat_groups"], own["optimizer_state_dict"], index)
                for own in self._optimizers
            ]
            pieces = {key: [flat[key][start : start + size] for flat in flats] for key in flats[0]}
            parts = {key: list(_span(own, 0, prod(shape))) for key, own in pieces.items()}
            self._add(name, shape, parts, self._first["optimizer_state_dict"], index)
            start += size
        for name, shape in (self._model.get("frozen_param_shapes") or {}).items():
            fragments = [model["frozen_param_fragments"][name] for model in self._models]
            self._add(name, shape, {"": list(_span(fragments, 0, prod(shape)))}, None, 0)

    @staticmethod
    def _flat(masters: list[Tensor], optimizer: Any, index: int) -> dict[str, Tensor]:
        """A rank's moments by name, and its masters under the empty one."""
        state = optimizer["state"].get(index, {}).items()
        return {"": masters[index]} | {k: v for k, v in state if torch.is_tensor(v) and v.dim()}

    def _add(
        self, name: str, shape: Any, parts: dict[str, list[Tensor]], optimizer: Any, index: int
    ) -> None:
        if sum(map(len, parts[""])) != prod(shape):
            raise files.damaged(self.path, f"it lacks a part of {name}")
        param = self.params[name] = Param(list(shape), parts.pop(""), dict(sorted(parts.items())))
        if optimizer is not None:
            param.group = next((g for g in optimizer["param_groups"] if index in g["params"]), None)
            # FusedAdam has counted in the group, and SGD doesn't count.
            steps = (param.group or {}).get("step", self.steps - self.skipped_steps)
            param.updates = int(optimizer["state"].get(index, {}).get("step", steps))

    @property
    def steps(self) -> int:
        return int(self._model["global_steps"])

    @property
    def skipped_steps(self) -> int:
        return int(self._model["skipped_steps"])

    def members(self) -> list[list[str]]:
        """The names of each group's parameters."""
        groups: dict[int, list[str]] = {}
        for name, param in self.params.items():
            if param.group is not None:
                groups.setdefault(id(param.group), []).append(name)
        return list(groups.values())

    def client_state(self) -> dict[str, Any]:
        return copy.deepcopy({k: v for k, v in self._model.items() if k not in _OWN_KEYS})

    def scheduler(self) -> dict[str, Any] | None:
        return copy.deepcopy(self._model["lr_scheduler"])  # type: ignore[no-any-return]

    def state_dict(self, exclude_frozen: bool) -> dict[str, Tensor]:
        state = {name: buffer.clone() for name, buffer in self.buffers.items()}
        for name, param in self.params.items():
            if param.group is not None or not (exclude_frozen and self._optimizers):
                state[name] = torch.cat([torch.empty(0), *param.weight]).float().view(param.shape)
        return state | {name: state[first] for name, first in self.ties.items() if first in state}

    def for_engine(self, with_optimizer: bool) -> dict[str, Any]:
        """The fields of an ``Imported`` of Rust's."""
        if with_optimizer and not self._optimizers:
            raise ValueError(
                f"{self.path} is from stage 0, whose optimizer's state zeroshard doesn't read; "
                "load it with load_optimizer_states=False"
            )
        params, runs = [], {}
        for name, param in self.params.items():
            runs[f"weight:{name}"] = list(map(export, param.weight))
            for key, parts in param.moments.items() if with_optimizer else ():
                runs[f"optimizer:{key}:{name}"] = [export(part.float()) for part in parts]
            dtype = DTYPE_NAMES[param.weight[0].dtype if param.weight else torch.float32]
            fields = {"name": name, "shape": param.shape, "dtype": dtype, "updates": param.updates}
            params.append(fields | {"cuts": [], "optimizer": self._optimizer(param)})
        applied, scaler = self.steps - self.skipped_steps, self._scaler()
        position = (self._model["lr_scheduler"] or {}).get("last_batch_iteration", applied - 1)
        manifest = {
            **{"version": 1, "sequence": 0, "latest": True, "files": [], "values": {}},
            **{"stage": self.stage, "precision": "fp32", "params": params},
            **{"steps": self.steps, "skipped_steps": self.skipped_steps},
            "schedule_steps": max(0, position + 1),
            "dynamic_scale": scaler.pop("dynamic"),
            "scaler": scaler,
            "keys": [{"name": name, "target": first} for name, first in self.ties.items()],
        }
        buffers = {name: pack(buffer, name) for name, buffer in self.buffers.items()}
        return {"path": self.path, "manifest": manifest, "buffers": buffers, "runs": runs}

    def _optimizer(self, param: Param) -> dict[str, Any] | None:
        if not (param.moments and param.updates):
            return None
        name = _RULES.get(tuple(param.moments), "an optimizer of DeepSpeed's")
        is_lamb = "max_coeff" in (param.group or ())
        fields = {"built_in": True, "moments": list(param.moments), "tensors": {}, "scalars": {}}
        return fields | {"name": "Lamb" if is_lamb else name}

    def _scaler(self) -> dict[str, Any]:
        own = getattr(self._first.get("loss_scaler"), "__dict__", {})
        return {
            "dynamic": "cur_iter" in own,
            "scale": float(own.get("cur_scale", 1)),
            "overflows": own.get("delayed_shift", 0) - own.get("cur_hysteresis", 0),
            "clean": max(0, own.get("cur_iter", 0) - own.get("last_overflow_iter", 0) - 1),
            "incurable": 0,
        }


def _is_data_parallel(name: str) -> bool:
    return "mp_rank_00_" in name and not name.startswith(("layer_", "expp_"))


def _span(flats: list[Tensor], start: int, stop: int) -> Iterator[Tensor]:
    """The elements from ``start`` to ``stop`` of what ``flats`` would be if they were joined."""
    for flat in flats:
        if max(start, 0) < min(stop, flat.numel()):
            yield flat.detach().reshape(-1)[max(start, 0) : stop]
        start, stop = start - flat.numel(), stop - flat.numel()
