"""Checkpoints that earlier releases wrote from PyTorch. Never write them again.

Each is ``start`` after 3 steps on 2 ranks, with the weights after those and after 2 more beside it.
"""

import json
from pathlib import Path

import pytest
import torch
from ranks import on_ranks
from safetensors.torch import load_file
from torch import nn, optim
from twins import DEVICE, assert_follows, assert_same_bits, build, config, mse, noise, step

import zeroshard

FOLDERS = {
    1: Path(__file__).parent / "fixtures/version-1-muon",
    3: Path(__file__).parent.parent / "crates/zeroshard/tests/checkpoint/version-3",
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 24, bias=False), nn.Linear(24, 6, bias=False)
        self.codes = nn.Parameter(torch.randint(256, (24, 24), dtype=torch.uint8), False)

    def forward(self, x):
        return self.down((self.up(x) @ (self.codes / 256 - 0.5)).tanh())


def loss_of(model, batch):
    return mse(model(noise(32, 6, seed=batch)), batch)


def start(transport, version, seed, layout="whole"):
    """Version 1 has the codes as a buffer, and Muon's state as that of a foreign optimizer."""
    model = build(Net, seed)
    trained = [model.up.weight, model.down.weight]
    optimizer = optim.Muon(trained, 0.02) if version == 1 else optim.AdamW(trained, 0.01, eps=1e-3)
    own = {"optimizer_state": "8bit"} if version == 3 else {}
    settings = config(transport, 3, layout, own=own)
    return zeroshard.initialize(model=model, optimizer=optimizer, config=settings)[0]


@pytest.mark.skipif(DEVICE != "cpu" or not hasattr(optim, "Muon"), reason="a CPU's Muon made it")
@pytest.mark.parametrize("version", FOLDERS)
@on_ranks(2)
def test_it_loads_whole_and_goes_on(transport, version):
    folder = FOLDERS[version]
    assert json.loads((folder / "zeroshard-checkpoint.json").read_text())["version"] == version
    saved, later = (load_file(folder / f"{name}.weights") for name in ("saved", "later"))
    engine = start(transport, version, seed=1, layout="flat")
    engine.load_checkpoint(folder)
    assert_same_bits(dict(engine.state_dict()), {name: saved[name] for name in engine.state_dict()})
    step(engine, loss_of, range(6, 10))
    got = {name: value.float() for name, value in engine.state_dict().items()}
    assert_follows(got, *({n: each[n].float() for n in got} for each in (later, saved)), 0.03)
