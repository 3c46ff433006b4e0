"""The stock Trainer's loop, with the engine behind its model and its optimizer."""

from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from .._bridge.config import ConfigLike, read_config
from .._bridge.libraries import check_versions
from .._bridge.tensors import DTYPES
from .._optim import optimizer as _optimizer
from .._optim import schedule as _schedule
from . import arguments, engines
from .engines import TrainerEngine, outline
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
        check_versions({"transformers": "5.27"})
        self.engine = None
        self._given_config = read_config(zeroshard_config)
        super().__init__(*args, **kwargs)
        self._fill_config(None)

    def _fill_config(self, steps: int | None) -> None:
        self._config = arguments.fill(self._given_config, self.args, self.model, steps)
        self._settings = self._config.settings()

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
        self.optimizer: Any = _optimizer.from_config(self._settings, groups, model)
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

    def _engine_for_reading(self) -> TrainerEngine:
        """Before training, this makes the engine that training will most likely want."""
        if self.engine is None or not self.engine._owns(self.model):
            given = self.optimizer
            trains = self.train_dataset is not None and not isinstance(given, _optimizer.Attached)
            optimizer, self.optimizer = self.create_optimizer() if trains else None, given
            self.engine = engines.start(self.model, optimizer, self._config, self.args.device)
        return self.engine

    def _engine_for_training(self) -> TrainerEngine:
        """Keeps the engine if it has this optimizer, or one like it that has taken no step."""
        is_new, engine = self.optimizer is None, self.engine
        self.create_optimizer()
        if engine is not None and engine._owns(self.model):
            fixed = ("clip", "precision")
            is_alike = all(engine._parts.settings[key] == self._settings[key] for key in fixed)
            is_unused = is_new and engine.global_steps == 0
            if is_alike and is_unused and outline(engine.optimizer) == outline(self.optimizer):
                self.optimizer = engine.optimizer
            if self.optimizer is engine.optimizer:
                if is_alike:
                    return engine
                raise ValueError(
                    "max_grad_norm or the precision has changed since the model was sharded; to go "
                    "on with a new optimizer, set trainer.optimizer = None"
                )
        self.engine = engines.start(self.model, self.optimizer, self._config, self.args.device)
        return self.engine

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> tuple[nn.Module, Any]:
        self._fill_config(max_steps)
        if self._created_lr_scheduler:
            self.lr_scheduler = None
        engine = self._engine_for_training()
        self.create_scheduler(max_steps)
        engine.lr_scheduler = self.lr_scheduler
        self.optimizer._is_accelerate_prepared = True
        self.accelerator.prepare_optimizer(self.optimizer)  # so that it hears of skipped steps
        self._load_optimizer_and_scheduler(resume_from_checkpoint)
        handler = self.callback_handler
        handler.model, handler.train_dataloader = self.model, train_dataloader
        handler.optimizer, handler.lr_scheduler = self.optimizer, self.lr_scheduler
        return self.model, train_dataloader

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> Any:
        self._engine_for_reading()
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

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """One pass, so that a rank that is done serves those that are still generating."""
        given = [inputs.get(name) for name in self.label_names]
        call = self._engine_for_reading()._parts.forward.call
        loss, logits, labels = call(super().prediction_step, model, inputs, *args, **kwargs)
        # The model got float labels in its own precision, but metrics need them as they were.
        if labels is not None and any(torch.is_tensor(g) and g.is_floating_point() for g in given):
            given = send_to_device(given, self.args.device)
            labels = given[0] if len(given) == 1 else tuple(given)
        return loss, logits, labels

    def _clip_grad_norm(self, model: nn.Module) -> None:
        """The engine clips, in its step."""

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> None:
        """It is known only after the step."""

    def _maybe_log_save_evaluate(self, loss: Tensor, norm: Any, *args: Any, **kwargs: Any) -> None:
        assert self.engine is not None
        super()._maybe_log_save_evaluate(loss, self.engine.get_global_grad_norm(), *args, **kwargs)
