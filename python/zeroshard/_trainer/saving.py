"""The Trainer's folders: the plain model for ``from_pretrained``, and the engine's checkpoint."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from .._checkpoint import deepspeed_files
from .._optim.schedule import Schedule
from .._params import state_dict as _state_dict
from .engines import TrainerEngine, has_engine

_STATE = transformers.trainer.TRAINER_STATE_NAME
_SCHEDULER = transformers.trainer.SCHEDULER_NAME


class Saving(transformers.Trainer):  # type: ignore[misc]
    engine: TrainerEngine | None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """With ``resume_from_checkpoint=True``, it passes over a save that was cut short."""
        if resume_from_checkpoint is True:
            resume_from_checkpoint = _newest_complete(Path(self.args.output_dir)) or True
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Writes the whole model, or a PEFT model's adapters. Every rank must call it."""
        if not has_engine(self.model):
            super().save_model(output_dir, _internal_call)
            return
        engine, folder = self._engine_for_reading(), output_dir or self.args.output_dir
        saves, skipped = self.args.should_save, _frozen_base(self.model)
        state = _state_dict.gather(
            self.model, engine._parts.weights, saves, skipped, engine._dtypes
        )
        self._save(folder, state_dict=state)
        if (
            saves
            and isinstance(self.model, transformers.PreTrainedModel)
            and not _is_peft(self.model)
        ):
            # The config was written with the dtype that the model computes in.
            self.model.config.dtype = next(iter(engine._dtypes.values()))
            self.model.config.save_pretrained(folder)
        self._meet("save_model")
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        assert self.engine is not None
        self.engine.save_checkpoint(output_dir, exclude_frozen_parameters=_is_peft(self.model))
        Path(output_dir, _SCHEDULER).unlink(missing_ok=True)  # an earlier run's, which would win

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self._meet("save_checkpoint")  # the Trainer's state, which comes next, marks it complete

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The weights come with the rest of the state, once there is an engine."""

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        assert self.engine is not None
        # In a DeepSpeed job, the Trainer saves its own scheduler beside the engine's checkpoint.
        apart, scheduler = Path(checkpoint, _SCHEDULER), self.engine.lr_scheduler
        is_apart = apart.exists() and not isinstance(scheduler, Schedule)
        self.engine.lr_scheduler = None if is_apart else scheduler
        try:
            self._load(checkpoint, module_only=False)
        finally:
            self.engine.lr_scheduler = scheduler
        if is_apart:
            self.lr_scheduler.load_state_dict(deepspeed_files.load(apart))

    def _load_best_model(self) -> None:
        self._load(self.state.best_model_checkpoint, module_only=True)

    def _load(self, folder: str, module_only: bool) -> None:
        assert self.engine is not None
        if self.engine.load_checkpoint(folder, load_module_only=module_only)[0] is None:
            raise ValueError(
                f"{folder} has no training state of zeroshard's, so the run can't go on from it; "
                "to start a new run from its weights, open it with from_pretrained"
            )

    def _meet(self, call: str) -> None:
        assert self.engine is not None
        self.engine._parts.world.run(self.engine._parts.core.meet(call, None))


def _is_peft(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def _frozen_base(model: Any) -> set[str]:
    """The weights that saving adapters doesn't need. PEFT may save the embeddings with them."""
    if not _is_peft(model):
        return set()
    needed: set[int] = set()
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        with suppress(AttributeError, NotImplementedError):
            needed |= set(map(id, getattr(model, getter)().parameters()))
    return {
        name
        for name, param in model.named_parameters(remove_duplicate=False)
        if not (param.requires_grad or id(param) in needed)
        and set(name.split(".")).isdisjoint(model.peft_config)
    }


def _newest_complete(folder: Path) -> str | None:
    steps = {}
    for state in folder.glob(f"checkpoint-*/{_STATE}"):
        try:
            steps[int(json.loads(state.read_bytes())["global_step"])] = os.fspath(state.parent)
        except (ValueError, KeyError, TypeError):
            continue
    return steps[max(steps)] if steps else None
