"""The stock Trainer's loop, with the engine behind its model and its optimizer."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _config, _optimizer, _schedule
from .._config import ConfigLike
from .._distributed import init_distributed
from .._engine import Engine
from .._log import logger
from .._parts import assemble
from .._tensors import DTYPES
from . import arguments
from .saving import Saving


class Trainer(Saving):
    """``transformers.Trainer``, with its training state sharded over the ranks.

    Args:
        zeroshard_config: A DeepSpeed config, as a dict or a path. What is ``"auto"`` or absent
            comes from ``TrainingArguments``, and a value that contradicts them is refused.

    Attributes:
        engine: The engine, once training or evaluation has started.
    """

    def __init__(self, *args: Any, zeroshard_config: ConfigLike, **kwargs: Any) -> None:
        self.engine = None
        self._given_config = _config.read(zeroshard_config)
        super().__init__(*args, **kwargs)
        self._fill_config(None)

    def _fill_config(self, steps: int | None) -> None:
        self._config = arguments.fill(self._given_config, self.args, self.model, steps)
        self._settings = _config.settings(self._config)

    def _build_accelerator_args(self, **kwargs: Any) -> Any:
        arguments.check(self.args)
        # The engine casts the weights and scales the loss.
        return super()._build_accelerator_args(**kwargs) | {"mixed_precision": "no"}

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The engine moves only this rank's share."""

    def create_optimizer(self, model: nn.Module | None = None) -> Any:
        """The config's optimizer if it names one, and as ever with no decay on biases and norms."""
        choice, model = self._settings["optimizer"], self.model if model is None else model
        if self.optimizer is not None or self.optimizer_cls_and_kwargs or choice is None:
            return super().create_optimizer(model)
        decayed = set(self.get_decay_parameter_names(model))
        trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
        groups = [
            {"params": [p for name, p in trained.items() if name in decayed]},
            {
                "params": [p for name, p in trained.items() if name not in decayed],
                "weight_decay": 0,
            },
        ]
        self.optimizer: Any = _optimizer.from_config(choice, groups)
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """The config's schedule if it names one."""
        choice, optimizer = self._settings["scheduler"], optimizer or self.optimizer
        if self.lr_scheduler is not None or choice is None:
            return super().create_scheduler(num_training_steps, optimizer)
        for group in optimizer.param_groups:  # an earlier run's schedule has changed them
            group["lr"] = group.setdefault("initial_lr", group["lr"])
        self.lr_scheduler: Any = _schedule.from_config(self._config, choice, optimizer)
        self._created_lr_scheduler: bool = True
        return self.lr_scheduler

    def _shard(self, trains: bool) -> Engine:
        """The engine of the current model. One that was made for evaluation is kept if it can."""
        if self.engine is not None and self.engine.module is self.model:
            if not trains or self.engine.optimizer is self.optimizer:
                return self.engine
            self.engine.destroy()
        self.engine, optimizer = None, None
        if trains:
            self.create_optimizer()
            _optimizer.check_fresh(optimizer := self.optimizer)
        named = self.model.named_parameters(remove_duplicate=False)
        self._dtypes = {name: param.dtype for name, param in named}

        init_distributed()
        group = dist.group.WORLD
        assert group is not None
        parts = assemble(self.model, optimizer, self._config, group, None, self.args.device)
        parts.backward.plain_is_divided = True
        self.engine = Engine(self.model, optimizer, None, None, group, parts)
        self.engine._steps_scheduler = False
        self.engine.set_gradient_accumulation_boundary(True)
        # Accelerate neither moves nor wraps what carries this mark.
        self.model._is_accelerate_prepared = True
        if group.rank() == 0:
            name = None if self._settings["optimizer"] or not trains else type(optimizer).__name__
            schedule = None if self._settings["scheduler"] else "the Trainer's"
            logger.info(parts.core.summary(name, schedule))
        return self.engine

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> tuple[nn.Module, Any]:
        self._fill_config(max_steps)
        if self._created_lr_scheduler:
            self.lr_scheduler = None
        self.create_optimizer()
        self.create_scheduler(max_steps)
        self._shard(trains=True).lr_scheduler = self.lr_scheduler
        self.optimizer._is_accelerate_prepared = True
        self.accelerator.prepare_optimizer(self.optimizer)  # so that it hears of skipped steps
        self._load_optimizer_and_scheduler(resume_from_checkpoint)
        handler = self.callback_handler
        handler.model, handler.train_dataloader = self.model, train_dataloader
        handler.optimizer, handler.lr_scheduler = self.optimizer, self.lr_scheduler
        return self.model, train_dataloader

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> Any:
        """Evaluation before training makes the engine that training will use."""
        if self.engine is None:
            self._shard(trains=self.train_dataset is not None)
        return model

    def _prepare_input(self, data: Any) -> Any:
        data, precision = super()._prepare_input(data), self._settings["precision"]
        is_cast = precision != "fp32" and isinstance(data, Tensor) and data.is_floating_point()
        return data.to(DTYPES[precision]) if is_cast else data

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        """One micro-batch. The optimizer's ``step`` ends the last one of a window."""
        assert self.engine is not None
        ends_window, backward = self.accelerator.sync_gradients, self.engine._parts.backward
        self.engine.set_gradient_accumulation_boundary(ends_window)
        loss: Tensor = super().training_step(*args, **kwargs)
        if not backward.must_run_it:
            backward.note_loss(loss, None, True)
        if not ends_window:
            self.engine.step()
        return loss

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        """One pass, so that a rank that is done serves those that are still generating."""
        return self._shard(trains=False)._parts.forward.call(
            super().prediction_step, *args, **kwargs
        )

    def _clip_grad_norm(self, model: nn.Module) -> None:
        """The engine clips, in its step."""

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> None:
        """It is known only after the step."""

    def _maybe_log_save_evaluate(self, loss: Tensor, norm: Any, *args: Any, **kwargs: Any) -> None:
        assert self.engine is not None
        super()._maybe_log_save_evaluate(loss, self.engine.get_global_grad_norm(), *args, **kwargs)
