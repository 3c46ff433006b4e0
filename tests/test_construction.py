"""Models that are sharded from birth: under ``zero.Init``, or from the meta device and files."""

import copy

import pytest
import torch
import transformers
from ranks import on_ranks
from safetensors.torch import save_file
from torch import nn
from twins import (
    Twin,
    assert_same_bits,
    build,
    config,
    mlp,
    mlp_loss,
    rank,
    sgd,
    tokens,
    train_both,
)

import zeroshard
from zeroshard.zero import GatheredParameters, Init

SETTINGS = config("auto")


class Handmade(nn.Module):
    """Initialises its children in every way that constructors do."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 4, padding_idx=3)
        self.layers = nn.ModuleList([nn.Linear(4, 4)])
        self.layers.extend(copy.deepcopy(self.layers[0]) for _ in range(2))
        row = self.layers[2].weight.data[1]
        self.head = nn.Linear(4, 11, bias=False)
        self.head.weight = self.embed.weight
        nn.init.constant_(self.layers[0].weight, 0.5)
        self.layers[1].weight.data.normal_().mul_(0.3)
        self.layers[1].bias.data = torch.arange(4.0) / 9
        with torch.no_grad():
            self.layers[0].bias[2] = self.layers[1].weight.sum()
        row.fill_(0.25)

    def forward(self, ids):
        hidden = self.embed(ids)
        for layer in self.layers:
            hidden = layer(hidden).tanh()
        return self.head(hidden)


def handmade_loss(model, batch):
    ids = tokens(6, seed=batch, vocabulary=11)
    return nn.functional.cross_entropy(model(ids), ids.flip(0))


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "vocab_size": 32}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 2}
    settings = transformers.LlamaConfig(**sizes, **counts, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(settings)


def llama_loss(model, batch):
    ids = tokens(2, 7, seed=batch)
    return model(ids, labels=ids).loss


def save(model, folder, **options):
    model.save_pretrained(folder, is_main_process=rank() == 0, **options)
    torch.distributed.barrier()


def check_twin(model, plain, loss_of, settings=SETTINGS, **arguments):
    optimizer = sgd(model.parameters())
    engine = zeroshard.initialize(model=model, optimizer=optimizer, config=settings, **arguments)[0]
    assert_same_bits(engine.state_dict(), plain.state_dict())
    assert len(list(model.parameters())) == len(list(plain.parameters()))
    train_both(engine, Twin(plain, sgd(plain.parameters())), loss_of)


@pytest.mark.parametrize("make, loss_of", [(Handmade, handmade_loss), (llama, llama_loss)])
@pytest.mark.parametrize("ranks, transport, stage", [(2, "auto", 3), (3, "torch", 1)])
@on_ranks()
def test_a_model_comes_out_as_rank_0_would_build_it(ranks, transport, stage, make, loss_of):
    settings = config(transport, stage)
    with Init(config_dict_or_path=settings):
        model = build(make, rank())
    check_twin(model, build(make), loss_of, settings)


@on_ranks(2)
def test_shards_can_wait_on_disk(tmp_path):
    zero = {"offload_param": {"device": "nvme", "nvme_path": str(tmp_path)}}
    settings = config("auto", zero=zero)
    with Init(config_dict_or_path=settings, remote_device="nvme"):
        model = build(Handmade, rank())
    check_twin(model, build(Handmade), handmade_loss, settings)


@on_ranks(2)
def test_writes_between_the_block_and_initialize_take_effect():
    with Init(config_dict_or_path=SETTINGS, dtype=torch.bfloat16):
        model = build(mlp, rank())
    assert model[0].weight.dtype == torch.bfloat16
    plain = build(mlp, 7)
    model.float().load_state_dict(plain.state_dict())
    with torch.no_grad():
        model[0].weight.copy_(plain[0].weight.mul_(2))
        plain[2].weight.fill_(0.1)
        with GatheredParameters(model[2].weight, modifier_rank=1):
            model[2].weight.fill_(rank() / 10)
    check_twin(model, plain, mlp_loss)


@on_ranks(2)
def test_parametrizations_and_copied_layers_come_out_right():
    def make():
        conv = nn.Conv1d(3, 4, 3)
        with GatheredParameters(conv.weight, modifier_rank=0):
            nn.utils.parametrizations.weight_norm(conv)
        normed = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 4))
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        return nn.Sequential(conv, normed, nn.TransformerEncoder(layer, 3))

    with Init(config_dict_or_path=SETTINGS):
        model = build(make, rank())
    engine = zeroshard.initialize(model=model, config=SETTINGS)[0]
    assert_same_bits(engine.state_dict(), build(make).state_dict())


@on_ranks(2)
def test_from_pretrained_works_inside(tmp_path):
    plain = build(llama)
    save(plain, tmp_path)
    with Init(config_dict_or_path=SETTINGS):
        model = transformers.LlamaForCausalLM.from_pretrained(tmp_path)
    check_twin(model, plain, llama_loss)


@on_ranks(2)
def test_nothing_outlasts_the_block():
    with pytest.raises(KeyError), Init(config_dict_or_path=SETTINGS):
        raise KeyError
    with Init(enabled=False):
        assert type(nn.Linear(2, 2).weight) is nn.Parameter
    assert not nn.modules.module._global_parameter_registration_hooks


@on_ranks(2)
def test_ranks_that_build_different_models_are_told():
    message = r"rank 0 came to the parameter Linear.weight \[3, 2\].*rank 1 to .*\[4, 2\]"
    with pytest.raises(RuntimeError, match=message), Init(config_dict_or_path=SETTINGS):
        nn.Linear(2, 3 + rank())
    with Init(config_dict_or_path=SETTINGS):
        model = mlp()
    with pytest.raises(RuntimeError, match=r"zero\.Init, which every rank must make"):
        model[0].weight.sum() if rank() == 0 else zeroshard.initialize(model=model, config={})


@pytest.mark.parametrize("transport, shard_size", [("auto", "1GB"), ("torch", "4kB")])
@on_ranks(2)
def test_a_meta_model_takes_its_weights_from_a_folder(transport, shard_size, tmp_path):
    plain = build(llama)
    save(plain, tmp_path, max_shard_size=shard_size)
    with torch.device("meta"):
        model = llama()
    check_twin(model, plain, llama_loss, config(transport), weights=tmp_path)
    assert_same_bits(dict(model.named_buffers()), dict(plain.named_buffers()))


@on_ranks(2)
def test_weights_that_do_not_fit_are_refused_by_name(tmp_path):
    own = tmp_path / f"{rank()}.safetensors"

    def refused(message, model, path=own):
        with pytest.raises((ValueError, RuntimeError), match=message):
            zeroshard.initialize(model=model, config=SETTINGS, weights=path)
        assert all(param.is_meta for param in model.parameters())

    save_file(mlp().state_dict(), own)
    with torch.device("meta"):
        fitting, wider, deeper, masked = mlp(), mlp(7, 14, 5), mlp(7, 13, 5, 2), mlp()
        masked.register_buffer("mask", torch.ones(3), persistent=False)
    refused(r"0\.weight is on the meta device.*pass weights=", fitting, None)
    refused(r"0\.weight in shape \[13, 7\], but the model in \[14, 7\]", wider)
    refused(r"lacks 4\.weight", deeper)
    refused("the buffer mask is on the meta device", masked)
    refused("neither a folder nor a file", fitting, own if rank() == 0 else tmp_path / "absent")
