"""A DeepSpeed loop with one import changed. It learns which of four spirals a point is on.

    zeroshard launch --ranks 2 -- python examples/pytorch_loop.py FOLDER

It saves to FOLDER after every epoch. Run it again with more --epochs, on any number of ranks, and
it goes on from there.
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import zeroshard  # where the script had: import deepspeed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("--epochs", type=int, default=5)
zeroshard.add_config_arguments(parser)
parser.set_defaults(deepspeed_config=Path(__file__).with_name("ds_config.json"))
args = parser.parse_args()

torch.manual_seed(0)
labels, radii = torch.randint(4, (2048,)), torch.rand(2048) + 0.2
points = torch.view_as_real(torch.polar(radii, 3 * radii + labels * torch.pi / 2))
model = nn.Sequential(nn.Linear(2, 96), nn.GELU(), nn.Linear(96, 96), nn.GELU(), nn.Linear(96, 4))

engine, _, loader, _ = zeroshard.initialize(
    args=args, model=model, training_data=TensorDataset(points, labels)
)
_, saved = engine.load_checkpoint(args.folder)
for epoch in range(saved["epochs"] if saved else 0, args.epochs):
    for x, y in loader:
        loss = nn.functional.cross_entropy(engine(x.to(engine.device)), y.to(engine.device))
        engine.backward(loss)
        engine.step()
    engine.save_checkpoint(args.folder, client_state={"epochs": epoch + 1}, keep=2)

with torch.no_grad():
    right = engine(points.to(engine.device)).argmax(1).cpu() == labels
if engine.global_rank == 0:
    print(f"accuracy after {engine.global_steps} steps: {right.float().mean():.3f}")
