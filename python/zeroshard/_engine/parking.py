"""Frees a GPU of the training state for a while, as RLHF does while another model runs."""

from collections.abc import Iterable
from enum import Enum

from .getters import Getters


class OffloadDeviceEnum(str, Enum):
    none = "none"
    cpu = "cpu"
    nvme = "nvme"


class OffloadStateTypeEnum(str, Enum):
    optim_states = "optim_states"
    hp_params = "hp_params"
    lp_params = "lp_params"
    lp_grads = "lp_grads"
    contiguous_grad_buffer = "contiguous_grad_buffer"


_TYPES = {"master": "hp_params", "weight": "lp_params", "grad": "lp_grads"}


class Parking(Getters):
    def offload_states(
        self,
        include: Iterable[str] | None = None,
        device: str = "cpu",
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """Moves this rank's shards from the GPU to the host, until they are next needed.

        ``include`` has DeepSpeed's kinds of state, and the default is all. Weights that stay whole
        stay where they are. ``pin_memory`` and ``non_blocking`` have no effect.
        """
        kinds = set(OffloadStateTypeEnum if include is None else map(OffloadStateTypeEnum, include))
        if OffloadDeviceEnum(device) == "nvme":
            raise ValueError('offload_states goes only to "cpu"; set offload_optimizer for NVMe')
        if device == "none" or self.device.type == "cpu":
            return
        if self._parts.foreign:
            raise RuntimeError(
                f"offload_states can't move the state of {self._parts.foreign[0].name}; use "
                "offload_optimizer in the config, or a built-in optimizer"
            )
        self.empty_partition_cache()
        self._parts.executor.park(lambda name: _TYPES.get(name, "optim_states") in kinds)

    def empty_partition_cache(self) -> None:
        """Releases the weights that are gathered."""
        self._parts.weights.sharded.before_release()
        self._parts.weights.sharded.release_all()

    def reload_states(self, non_blocking: bool = False) -> None:
        """Brings them back now."""
        self._parts.executor.park(None)
