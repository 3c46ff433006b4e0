import torch
from accelerate import Accelerator, DeepSpeedPlugin

from . import common
from .common import ACCUMULATION, BATCH, CLIP, DECAY, EPS, LR, STEPS


def prepare(models, name, ds, in_config):
    common.start_accelerate(ds)
    if in_config and ds is not None:
        params = {"lr": "auto", "weight_decay": "auto", "eps": EPS}
        ds = ds | {"optimizer": {"type": "AdamW", "params": params}}
    plugin = ds and DeepSpeedPlugin(ds | {"gradient_clipping": CLIP}, zero3_init_flag=True)
    accelerator = Accelerator(
        deepspeed_plugin=plugin,
        gradient_accumulation_steps=ACCUMULATION,
        step_scheduler_with_optimizer=False,
    )
    model = common.pretrained(models / name)

    def schedule(optimizer):
        return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)

    if in_config and ds is not None:
        from accelerate.utils import DummyOptim, DummyScheduler

        optimizer = DummyOptim(model.parameters(), LR, DECAY)
        scheduler = DummyScheduler(optimizer, lr_scheduler_callable=schedule)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), LR, eps=EPS, weight_decay=DECAY)
        scheduler = schedule(optimizer)
    rows = common.rows(BATCH * ACCUMULATION * STEPS // 2)
    loader = torch.utils.data.DataLoader(rows, BATCH // common.ranks(ds))
    return accelerator, *accelerator.prepare(model, optimizer, scheduler, loader)


def train(models, folder, ds, in_config=False):
    """Its second epoch is another run's, which resumes from the first."""
    losses, norms = [], []
    for name in ("base", "other"):
        accelerator, model, optimizer, scheduler, loader = prepare(models, name, ds, in_config)
        if name == "other":
            accelerator.load_state(folder / "state")
        for batch in loader:
            with accelerator.accumulate(model):
                loss = model(**batch).loss
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    norms.append(float(accelerator.clip_grad_norm_(model.parameters(), CLIP)))
                optimizer.step()
                if accelerator.sync_gradients:
                    scheduler.step()
                optimizer.zero_grad()
            losses.append(accelerator.gather(loss.detach()).mean().item())
        accelerator.save_state(folder / "state")
    plain = accelerator.unwrap_model(model)
    state = accelerator.get_state_dict(model)
    if accelerator.is_main_process:
        plain.save_pretrained(folder / "final", state_dict=state)
    saved = common.saved(folder / "final/model.safetensors", ds)
    return {"losses": losses, "norms": norms, "weights": common.weights(plain), "saved": saved}


def train_from_config(models, folder, ds):
    return train(models, folder, ds, in_config=True)
