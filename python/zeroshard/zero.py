"""Working with sharded parameters, under the names that ``deepspeed.zero`` has."""

import threading
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ContextDecorator, ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.hooks import RemovableHandle

from ._bridge.config import ConfigLike, read_config
from ._bridge.libraries import standing_in
from ._deepspeed.modules import attribute
from ._params import marks
from ._params.construction import Construction, NewHandle, new_handle
from ._params.saved import saving_parameters_themselves
from ._params.weights import Weights
from ._ranks.distributed import init_distributed

__all__ = ["GatheredParameters", "Init", "register_external_parameter"]

if not TYPE_CHECKING:
    __getattr__, __path__ = partial(attribute, __name__), []


class Init(ContextDecorator):
    """Shards each parameter as it is made, so that no rank ever holds the whole model.

    Every rank must run the same code, inside the block and up to ``initialize``. The model gets
    the values that rank 0 would have given it alone.

    Args:
        module: A model that is already built, to shard at once.
        data_parallel_group: The ranks to shard over. The default is all of them.
        remote_device: With ``"nvme"``, shards wait in the config's ``offload_param.nvme_path``, as
            they do if it offloads parameters there. Otherwise they wait in host memory.
        config_dict_or_path: A DeepSpeed config. ``config`` is an older name.
        dtype: What float parameters are cast to. By default they stay as they are built, so that
            the masters start from all their bits.

    ``mem_efficient_linear`` and ``pin_memory`` have no effect.
    """

    def __init__(
        self,
        module: nn.Module | None = None,
        data_parallel_group: dist.ProcessGroup | None = None,
        mem_efficient_linear: bool = True,
        remote_device: str | torch.device | None = None,
        pin_memory: bool = False,
        config_dict_or_path: ConfigLike | None = None,
        config: ConfigLike | None = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        mpu: Any = None,
        **parallelism: Any,
    ) -> None:
        self._handles: list[RemovableHandle] = []
        self._construction: Construction | None = None
        if not enabled:
            return
        if asked := [name for name, v in {"mpu": mpu, **parallelism}.items() if v is not None]:
            raise ValueError(f"zeroshard's zero.Init doesn't support {asked[0]}; leave it out")
        if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
            raise ValueError(f"dtype is {dtype!r}; only fp32, bf16 and fp16 can train")
        given = config_dict_or_path if config_dict_or_path is not None else config
        settings = read_config(given if given is not None else {}).settings()
        if str(remote_device) == "nvme" and "nvme" not in settings["offload_param"]:
            raise ValueError(
                'remote_device is "nvme", which needs a folder; pass a config with stage 3 and '
                'zero_optimization.offload_param.device "nvme"'
            )
        init_distributed()
        group = data_parallel_group or dist.group.WORLD
        assert group is not None
        self._construction = Construction(group, settings, dtype)
        for name, param in module.named_parameters() if module is not None else ():
            self._adopt(param, name)

    def __enter__(self) -> "Init":
        thread = threading.get_ident()

        def hook(module: nn.Module, name: str, param: nn.Parameter) -> None:
            if threading.get_ident() == thread:
                self._adopt(param, f"{type(module).__name__}.{name}")

        self._handles.append(register_module_parameter_registration_hook(hook))
        return self

    def __exit__(self, *error: object) -> None:
        self._handles.pop().remove()

    def _adopt(self, param: nn.Parameter, name: str) -> None:
        if self._construction is not None and id(param) not in Weights.owners:
            self._construction.adopt(param, name)


class GatheredParameters(ExitStack):
    """Keeps ``params`` whole for a ``with`` block.

    Reading a parameter needs no such block. With ``modifier_rank``, what that rank wrote to the
    parameters replaces every rank's values at the end. Every rank must enter it if one writes, and
    before ``initialize``. ``fwd_module`` has no effect.
    """

    def __init__(
        self,
        params: Tensor | Iterable[Tensor | None] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        super().__init__()
        listed = [params] if params is None or isinstance(params, Tensor) else list(params)
        # Libraries pass sets, whose order differs between the ranks.
        given = (param for param in listed if enabled and isinstance(param, Tensor))
        self._params = sorted(given, key=lambda param: vars(param).get("ds_id", -1))
        self._modifier_rank = modifier_rank

    def __enter__(self) -> Any:
        by_owner: dict[Weights, dict[int, None]] = defaultdict(dict)
        new: dict[Construction, list[NewHandle]] = defaultdict(list)
        for param in self._params:
            if (owner := Weights.owners.get(id(param))) is not None:
                by_owner[owner][owner.index_of[id(param)]] = None
            elif (handle := new_handle(param)) is not None:
                new[handle.owner].append(handle)
        for construction, handles in new.items():
            self.enter_context(construction.gathered(handles, self._modifier_rank))
        for owner, indices in by_owner.items():
            self.enter_context(owner.gathered(sorted(indices), self._modifier_rank))
        self.enter_context(marks.available(self._params))
        if by_owner and standing_in():
            self.enter_context(saving_parameters_themselves())
        return self


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Does nothing, because a parameter is gathered wherever it is used."""
