import os
import sys

import torch
import torch.distributed as dist
from safetensors.torch import load_file

STEPS, BATCH, ACCUMULATION, VOCABULARY = 4, 4, 2, 32
# A large `eps` makes a gradient of the wrong scale show.
LR, EPS, DECAY, CLIP = 0.01, 0.01, 0.1, 0.5
WORDS = ["<pad>", "<s>", "</s>", *(f"w{n}" for n in range(3, VOCABULARY))]


def ranks(ds):
    return 1 if ds is None else dist.get_world_size()


def write_models(folder):
    """``base``, and ``other``, which a resumed run starts from so that an idle load fails."""
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    special["model_input_names"] = ["input_ids", "attention_mask"]
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        num_attention_heads=2, vocab_size=VOCABULARY, tie_word_embeddings=True, **sizes
    )
    for seed, name in enumerate(["base", "other"]):
        torch.manual_seed(seed)
        transformers.LlamaForCausalLM(config).save_pretrained(folder / name)
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)
        tokenizer.save_pretrained(folder / name)


def pretrained(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def rows(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, VOCABULARY, (count, 8), generator=generator)
    return [{"input_ids": row, "labels": row} for row in ids]


def weights(model):
    """As training repositories collect them."""
    if "deepspeed" not in sys.modules:
        return {name: p.detach().cpu().clone() for name, p in model.named_parameters()}
    import deepspeed

    whole = {}
    for name, param in model.named_parameters():
        with deepspeed.zero.GatheredParameters([param], enabled=hasattr(param, "ds_id")):
            whole[name] = param.data.detach().cpu().clone()
    return whole


def saved(path, ds):
    if ds is not None:
        dist.barrier()
    return load_file(path)


def start_accelerate(ds):
    """Forgets the last job, and on CPUs names the back end."""
    from accelerate.state import AcceleratorState, GradientState, PartialState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    unset_hf_deepspeed_config()
    if ds is not None:
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        PartialState(**{} if torch.cuda.is_available() else {"backend": "gloo"})


def arguments(kind, folder, ds, **changes):
    """``TrainingArguments`` or a subclass, with the same global batches at any number of ranks."""
    start_accelerate(ds)
    values = {
        "max_steps": STEPS,
        "per_device_train_batch_size": BATCH // ranks(ds),
        "per_device_eval_batch_size": BATCH // ranks(ds),
        "gradient_accumulation_steps": ACCUMULATION,
        "learning_rate": LR,
        "adam_epsilon": EPS,
        "max_grad_norm": CLIP,
        "warmup_steps": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "bf16": False,
        "dataloader_pin_memory": False,
        "deepspeed": ds,
        "accelerator_config": {"use_configured_state": ds is not None},
    }
    return kind(str(folder), **values | changes)


def logged(trainer, *names):
    history = trainer.state.log_history
    return {name: [float(row[name]) for row in history if name in row] for name in names}
