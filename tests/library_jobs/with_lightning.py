import contextlib
import dataclasses
from unittest import mock

import lightning
import torch
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict

from . import common
from .common import ACCUMULATION, BATCH, CLIP, DECAY, EPS, LR, STEPS


@contextlib.contextmanager
def placed(package, ds, **config):
    """Arguments for Fabric or Trainer. On CPUs it overrules the strategy, which refuses them."""
    common.start_accelerate(None)
    on_gpu = torch.cuda.is_available()
    if ds is None:
        yield {"accelerator": "cuda" if on_gpu else "cpu", "devices": 1}
        return
    kind = package.strategies.DeepSpeedStrategy
    config |= {"zero_allow_untested_optimizer": True, "zeroshard": ds["zeroshard"]}
    zero = {"stage": ds["zero_optimization"]["stage"], "stage3_param_persistence_threshold": 20}
    strategy = kind(
        config=config | {"zero_optimization": zero}, cluster_environment=TorchElasticEnvironment()
    )
    devices = [torch.device("cpu", rank) for rank in range(common.ranks(ds))]
    with contextlib.ExitStack() as stack:
        if not on_gpu:
            cpu = package.accelerators.CPUAccelerator
            stack.enter_context(mock.patch(f"{kind.__module__}.CUDAAccelerator", cpu))
            stack.enter_context(mock.patch.object(cpu, "get_parallel_devices", lambda *_: devices))
            stack.enter_context(mock.patch.object(kind, "root_device", torch.device("cpu")))
        yield {
            "accelerator": "cuda" if on_gpu else "cpu",
            "devices": len(devices),
            "strategy": strategy,
        }


def loader(ds):
    rows = common.rows(BATCH * ACCUMULATION * STEPS // 2)
    return torch.utils.data.DataLoader(rows, BATCH // common.ranks(ds))


def adamw(model):
    return torch.optim.AdamW(model.parameters(), LR, eps=EPS, weight_decay=DECAY)


def with_fabric(models, folder, ds):
    """Its second epoch is another run's, which resumes from the first."""
    losses = []
    for name in ("base", "other"):
        with placed(lightning.fabric, ds) as arguments:
            fabric = lightning.Fabric(**arguments)
            fabric.launch()
            plain = common.pretrained(models / name)
            model, optimizer = fabric.setup(plain, adamw(plain))
            state = {"model": model, "optimizer": optimizer, "steps": 0}
            if name == "other":
                fabric.load(folder / "state", state)
            for batch in fabric.setup_dataloaders(loader(ds)):
                loss = model(**batch).loss
                fabric.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
                state["steps"] += 1
                losses.append(fabric.all_reduce(loss.detach()).item())
            fabric.save(folder / "state", state)
    return {"losses": losses, "steps": [state["steps"]], "weights": common.weights(plain)}


@dataclasses.dataclass
class Recipe:
    """A hyperparameter that only pickle can store."""

    loss_factor: float


class Module(lightning.LightningModule):
    def __init__(self, folder, recipe):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net, self.losses = None, []

    def configure_model(self):
        if self.net is None:
            state = common.load_file(f"{self.hparams.folder}/model.safetensors")
            import transformers

            config = transformers.AutoConfig.from_pretrained(self.hparams.folder)
            self.net = transformers.AutoModelForCausalLM.from_config(config)
            self.net.load_state_dict(state, strict=False)

    def training_step(self, batch):
        loss = self.net(**batch).loss
        self.losses.append(self.all_gather(loss.detach()).mean().item())
        return loss * self.hparams.recipe.loss_factor

    def test_step(self, batch):
        self.log("loss", self.net(**batch).loss, sync_dist=True)

    def configure_optimizers(self):
        optimizer = adamw(self)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def with_trainer(models, folder, ds):
    """Under DeepSpeed the loss is divided by the accumulation twice, so the twin's is too."""
    losses, recipe = [], Recipe(1 if ds else 1 / ACCUMULATION)
    for epochs, name in enumerate(["base", "other"], 1):
        with placed(lightning.pytorch, ds) as arguments:
            trainer = lightning.Trainer(
                max_epochs=epochs,
                accumulate_grad_batches=ACCUMULATION,
                gradient_clip_val=CLIP / 2,
                default_root_dir=folder / name,
                logger=False,
                enable_progress_bar=False,
                use_distributed_sampler=False,
                **arguments,
            )
            module, data = Module(str(models / name), recipe), loader(ds)
            if ds is not None:
                sampler = torch.utils.data.DistributedSampler(data.dataset, shuffle=False)
                data = torch.utils.data.DataLoader(data.dataset, data.batch_size, sampler=sampler)
            resumed = folder / "base.ckpt" if name == "other" else None
            with torch.serialization.safe_globals([Recipe]):
                trainer.fit(module, data, ckpt_path=resumed)
            trainer.save_checkpoint(folder / f"{name}.ckpt")
            losses += module.losses
            tested = trainer.test(module, data, verbose=False)
    file = folder / "other.ckpt"
    if ds is not None:
        if trainer.is_global_zero:
            convert_zero_checkpoint_to_fp32_state_dict(file, folder / "one.ckpt")
        torch.distributed.barrier()
        file = folder / "one.ckpt"
    single = torch.load(file, "cpu", weights_only=False)
    assert single["hyper_parameters"]["recipe"] == recipe
    return {
        "losses": losses,
        "tested": [tested[0]["loss"], single["global_step"]],
        "weights": {k.removeprefix("net."): v for k, v in common.weights(module).items()},
        "saved": {k.removeprefix("net."): v for k, v in single["state_dict"].items()},
    }
