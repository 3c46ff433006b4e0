"""The config's five schedules, as classes that a script can make."""

from typing import Any

from torch.optim import Optimizer

from .._bridge.config import read_config
from .._optim.schedule import Schedule


class _Named(Schedule):
    # DeepSpeed's arguments after the optimizer, in its order.
    _order: str

    def __init__(self, optimizer: Optimizer, *args: Any, **params: Any) -> None:
        names, kind = [*self._order.split(), "last_batch_iteration"], type(self).__name__
        if len(args) > len(names) or params.keys() - names[len(args) :]:
            raise TypeError(f"{kind} takes an optimizer and then {', '.join(names)}")
        params |= dict(zip(names, args, strict=False))
        position = params.pop("last_batch_iteration", -1)
        name = next(k.__name__ for k in type(self).__mro__ if k.__name__ in VALID_LR_SCHEDULES)
        super().__init__(read_config({"scheduler": {"type": name, "params": params}}), optimizer)
        self.step(position)


class WarmupLR(_Named):
    _order = "warmup_min_lr warmup_max_lr warmup_num_steps warmup_type"


class WarmupDecayLR(_Named):
    _order = f"total_num_steps {WarmupLR._order}"


class WarmupCosineLR(_Named):
    _order = "total_num_steps warmup_min_ratio warmup_num_steps cos_min_ratio warmup_type"


class OneCycle(_Named):
    _order = """cycle_min_lr cycle_max_lr decay_lr_rate cycle_first_step_size cycle_second_step_size
        cycle_first_stair_count cycle_second_stair_count decay_step_size cycle_momentum
        cycle_min_mom cycle_max_mom decay_mom_rate"""


class LRRangeTest(_Named):
    _order = """lr_range_test_min_lr lr_range_test_step_size lr_range_test_step_rate
        lr_range_test_staircase"""


VALID_LR_SCHEDULES = [kind.__name__ for kind in _Named.__subclasses__()]
