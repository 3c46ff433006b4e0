import torch
import trl
from datasets import Dataset

from . import common


def texts(count, seed):
    """Of unequal lengths."""
    rows = common.rows(count, seed)
    words = (
        [common.WORDS[n] for n in row["input_ids"][: 3 + at % 5]] for at, row in enumerate(rows)
    )
    return [" " + " ".join(each) for each in words]


def finish(trainer, folder, ds):
    trainer.train()
    trainer.save_model(folder / "final")
    return common.logged(trainer, "loss", "grad_norm") | {
        "weights": common.weights(trainer.model),
        "saved": common.saved(folder / "final/model.safetensors", ds),
    }


def sft(models, folder, ds):
    args = common.arguments(trl.SFTConfig, folder, ds)
    data = Dataset.from_dict({"prompt": texts(32, 0), "completion": texts(32, 1)})
    return finish(trl.SFTTrainer(str(models / "base"), args, train_dataset=data), folder, ds)


def dpo(models, folder, ds):
    args = common.arguments(trl.DPOConfig, folder, ds, beta=1.0)
    data = {"prompt": texts(32, 0), "chosen": texts(32, 1), "rejected": texts(32, 2)[::-1]}
    model, reference = (common.pretrained(models / name) for name in ("base", "other"))
    trainer = trl.DPOTrainer(model, reference, args=args, train_dataset=Dataset.from_dict(data))
    return finish(trainer, folder, ds)


def grpo(models, folder, ds, gathers):
    """Each rank's completions stop at another length."""
    length = 3 + 4 * torch.distributed.get_rank()
    options = {"num_generations": 2, "beta": 0.1, "ds3_gather_for_generation": gathers}
    args = common.arguments(trl.GRPOConfig, folder, ds, max_completion_length=length, **options)
    lengths = []

    def reward(completion_ids, **_):
        lengths.extend(map(len, completion_ids))
        return [sum(ids) / len(ids) for ids in completion_ids]

    data = Dataset.from_dict({"prompt": texts(32, 0)})
    trainer = trl.GRPOTrainer(str(models / "base"), reward, args, train_dataset=data)
    result = finish(trainer, folder, ds)
    assert max(lengths) == length and trainer.state.global_step == common.STEPS
    return result
