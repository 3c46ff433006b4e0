"""Frozen parameters of any dtype are sharded, and keep their bits."""

import gc
import json
import subprocess
import sys

import pytest
import torch
from ranks import TARGET, on_ranks
from safetensors.torch import load_file
from torch import nn
from twins import (
    BF16,
    DEVICE,
    Twin,
    build,
    config,
    mse,
    noise,
    rank,
    sgd,
    shared_folder,
    step,
    tokens,
    train_both,
)

import zeroshard
from zeroshard._params.model import parameters

DTYPES = [torch.bfloat16, torch.float16, torch.uint8, torch.int64, torch.float8_e4m3fn]


def patterns(dtype, shift=0):
    words = torch.arange(-(2**15), 2**15, dtype=torch.int32).roll(shift).short()
    return words.view(dtype)[: -1 if dtype == torch.uint8 else None].clone()


class Packed(nn.Module):
    def __init__(self, dtypes, shift=0):
        super().__init__()
        self.head = nn.Linear(3, 3)
        self.packed = nn.ParameterList(nn.Parameter(patterns(d, shift), False) for d in dtypes)

    def forward(self, x):
        self.seen = [each.view(torch.uint8).clone() for each in self.packed]
        return self.head(x)


def assert_kept(tensors, dtypes):
    for tensor, dtype in zip(tensors, dtypes, strict=True):
        assert torch.equal(tensor.cpu().view(torch.uint8), patterns(dtype).view(torch.uint8)), dtype


@pytest.mark.parametrize(
    "keys", [{"stage": 1}, {"offload": True}, {"layout": "tensor", "bf16": BF16}]
)
@on_ranks(2)
def test_every_bit_pattern_survives(transport, keys):
    dtypes = [d for d in DTYPES if d != torch.float16 or "bf16" not in keys]

    def start(shift, **keys):
        model = build(lambda: Packed(dtypes, shift))
        return zeroshard.initialize(model=model, optimizer=sgd, config=config(transport, **keys))[0]

    def of(state):
        assert [state[f"packed.{nth}"].dtype for nth in range(len(dtypes))] == dtypes
        return [state[f"packed.{nth}"] for nth in range(len(dtypes))]

    engine, loaded, copied = start(rank(), **keys), start(5, layout="whole"), start(7, **keys)
    step(engine, lambda model, batch: mse(model(noise(2, 3, seed=batch, like=model)), 0), range(4))
    assert_kept(engine.module.seen, dtypes)
    assert_kept(of(engine.state_dict()), dtypes)
    with shared_folder() as folder:
        engine.save_checkpoint(folder)
        loaded.load_checkpoint(folder)
        engine.save_16bit_model(folder / "model", dtype=torch.bfloat16)
        exported = load_file(folder / "model/model.safetensors")
    assert_kept([exported[f"packed.{len(dtypes) - nth}"] for nth in (3, 2, 1)], dtypes[-3:])
    copied.load_state_dict(loaded.state_dict())
    copied.destroy()
    assert_kept([each.data for each in copied.module.packed], dtypes)
    whole = sum(each.nbytes for each in engine.module.packed)
    assert loaded.memory_report()["weights"] < 0.7 * whole


def test_a_tensor_subclass_is_refused_by_name():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model := nn.Sequential(nn.Linear(32, 32)), Int8WeightOnlyConfig())
    with pytest.raises(ValueError, match=r"0\.weight is a \w+Tensor"):
        parameters(model)


def qlora(folder, storage, targets=("q_proj", "down_proj")):
    import peft
    import transformers

    four_bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_quant_storage=storage,
    )
    options = {"quantization_config": four_bits, "device_map": DEVICE, "dtype": torch.float32}
    base = transformers.LlamaForCausalLM.from_pretrained(folder, **options)
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(base, lora).train()


@pytest.mark.skipif(TARGET == "simulated", reason="bitsandbytes has no kernels for it")
@pytest.mark.parametrize(
    "storage, stage", [(torch.uint8, 3), (torch.bfloat16, 3), (torch.bfloat16, 1)]
)
@on_ranks(2)
def test_qlora_trains_as_unsharded(transport, storage, stage):
    import transformers

    pytest.importorskip("bitsandbytes")

    def loss_of(model, batch):
        return model(ids := tokens(2, 6, seed=batch), labels=ids).loss

    def start(name):
        model = qlora(folder / name, storage)
        return zeroshard.initialize(model=model, optimizer=sgd, config=config(transport, stage))[0]

    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 2,
        "vocab_size": 32,
    }
    with shared_folder() as folder:
        shape = transformers.LlamaConfig(num_hidden_layers=4, **sizes)
        for seed, name in enumerate(["base", "other"]):
            build(lambda: transformers.LlamaForCausalLM(shape), seed).save_pretrained(folder / name)
        torch.distributed.barrier()
        plain = qlora(folder / "base", storage)
        # Only rank 0's base counts, with its scales.
        engine, resumed = start(["base", "other"][rank()]), start("other")
        twin = Twin(plain, sgd(plain.parameters()))
        twin.weights = lambda: {
            n: p.detach().cpu().clone() for n, p in plain.named_parameters() if "lora" in n
        }
        twin.start = twin.weights()
        train_both(engine, twin, loss_of, steps=2)
        engine.save_checkpoint(folder / "saves")
        resumed.load_checkpoint(folder / "saves")
    codes = {name: p for name, p in plain.named_parameters() if hasattr(p, "quant_state")}
    state = resumed.state_dict()
    assert all(
        torch.equal(state[n].view(torch.uint8), p.data.cpu().view(torch.uint8))
        for n, p in codes.items()
    )
    with torch.no_grad():
        assert torch.equal(loss_of(resumed.eval(), 0), loss_of(engine.eval(), 0))
    if stage == 3:
        held = sum(own["weight"].numel() for n, own in engine.local_state().items() if n in codes)
        assert abs(held / sum(p.nbytes for p in codes.values()) - 0.5) < 0.05
        loss = loss_of(engine.train(), 0)
        gc.collect()
        handles = engine._parts.weights.sharded.handles.values()
        assert not [
            h.name
            for h in handles
            if any(c.storage() for c in h._released) and h.name in codes and ".0." in h.name
        ]
        engine.backward(loss)


@pytest.mark.skipif(TARGET == "simulated", reason="bitsandbytes has no kernels for it")
@on_ranks(3)
def test_a_rank_holds_its_share_of_a_4_bit_base_as_planned(transport):
    import transformers

    pytest.importorskip("bitsandbytes")
    shape = transformers.LlamaConfig(
        num_hidden_layers=2, hidden_size=256, intermediate_size=512, vocab_size=32
    )
    settings = config(transport, optimizer={"type": "AdamW"})
    with shared_folder() as folder:
        transformers.LlamaForCausalLM(shape).save_pretrained(folder)
        (path := folder / f"{rank()}.json").write_text(json.dumps(settings))
        torch.distributed.barrier()
        model = qlora(folder, torch.uint8, "all-linear")
        flags = ["--config", path, "--model", folder, "--qlora", "4", "--ranks", "3", "--json"]
        printed = subprocess.check_output([sys.executable, "-m", "zeroshard", "plan", *flags])
    codes = {n: p.nbytes for n, p in model.named_parameters() if hasattr(p, "quant_state")}
    engine = zeroshard.initialize(model=model, config=settings)[0]
    held = sum(own["weight"].numel() for n, own in engine.local_state().items() if n in codes)
    assert held / sum(codes.values()) == pytest.approx(1 / 3, rel=0.02)
    planned, report = json.loads(printed)["bytes_by_kind"], engine.memory_report()
    for kind in ("weights", "gradients", "moments"):
        assert report[kind] == pytest.approx(planned[kind], rel=0.02)
