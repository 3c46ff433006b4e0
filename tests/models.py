"""Small models, each with the loss of a numbered batch."""

import pytest
import torch
from torch import nn
from twins import mlp, mse, noise, tokens


class Twice(nn.Module):
    """Five-wide layers that are each called twice."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(5, 5) for _ in range(2))
        self.head = nn.Linear(5, 1)

    def forward(self, x):
        for layer in [*self.layers, *self.layers]:
            x = layer(x).tanh()
        return self.head(x)


class Tied(nn.Module):
    """A language model whose embedding is its head."""

    def __init__(self):
        super().__init__()
        self.embed, self.body = nn.Embedding(11, 4), mlp(4, 6, 4)
        self.head = nn.Linear(4, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.body(self.embed(ids)))

    def decode(self, ids, count):
        """Calls the parts directly."""
        for _ in range(count):
            logits = self.head(self.body(self.embed(ids[-2:]).sum(0)))
            ids = torch.cat([ids, logits.argmax()[None]])
        return ids


def tied_loss(model, batch):
    ids = tokens(6, seed=batch, vocabulary=11)
    return nn.functional.cross_entropy(model(ids).float(), ids.roll(1))


def resnet18():
    """With no kinks, at which a weight that rounds the other way gives another gradient."""
    model = pytest.importorskip("torchvision").models.resnet18(num_classes=3)
    model.maxpool = nn.AvgPool2d(3, 2, 1)
    for module in [module for module in model.modules() if hasattr(module, "relu")]:
        module.relu = nn.SiLU(inplace=True)
    return model


def image_loss(model, batch):
    return mse(model(noise(8, 3, 32, 32, seed=batch, like=model)), batch)


def hugging_face(kind, **extra):
    """A tiny model without dropout, in training mode."""
    import transformers as hf

    size = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    size["intermediate_size"] = 24
    text = size | {"vocab_size": 32, "max_position_embeddings": 32}
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    gpt2 = {"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": 32, "n_positions": 32}
    gpt2 |= {"bos_token_id": 0, "eos_token_id": 0, "resid_pdrop": 0, "embd_pdrop": 0}
    t5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "vocab_size": 32}
    name, options = {
        "bert": ("BertForMaskedLM", text | still),
        "gpt2": ("GPT2LMHeadModel", gpt2 | {"attn_pdrop": 0}),
        "llama": ("LlamaForCausalLM", text | {"num_key_value_heads": 1}),
        "mixtral": ("MixtralForCausalLM", text | {"num_key_value_heads": 1}),
        "t5": (
            "T5ForConditionalGeneration",
            t5 | {"dropout_rate": 0.0, "decoder_start_token_id": 0},
        ),
        "vit": ("ViTForImageClassification", size | still | {"image_size": 8, "patch_size": 4}),
    }[kind]
    model = getattr(hf, name)
    return model(model.config_class(**options | extra)).train()


def checkpointed(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def text_loss(model, batch):
    ids = tokens(2, 7, seed=batch)
    return model(input_ids=ids, labels=ids).loss


def vit_loss(model, batch):
    return mse(model(pixel_values=noise(2, 3, 8, 8, seed=batch, like=model)).logits, batch)
