"""A script as DeepSpeed's tutorials write it. It knows nothing of zeroshard.

zeroshard as-deepspeed -- deepspeed --num_gpus 2 examples/deepspeed_tutorial.py OUT \
    --deepspeed --deepspeed_config examples/ds_config.json
"""

import argparse
import os

import deepspeed
import deepspeed.comm as dist
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import safe_get_full_grad
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from torch import nn


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.out = nn.Sequential(nn.Linear(8, 32), nn.Tanh()), nn.Linear(32, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.out(deepspeed.checkpointing.checkpoint(self.hidden, x))


def main() -> None:
    parser = deepspeed.add_config_arguments(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("out")
    parser.add_argument("--local_rank", type=int, default=-1)
    args = parser.parse_args()
    deepspeed.init_distributed(get_accelerator().communication_backend_name())
    assert args.local_rank == dist.get_local_rank()
    get_accelerator().set_device(args.local_rank)
    device = get_accelerator().device_name(args.local_rank)

    torch.manual_seed(0)
    net, inputs = Net(), torch.randn(256, 8)
    data = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
    engine, _, loader, _ = deepspeed.initialize(
        args=args, model=net, model_parameters=net.parameters(), training_data=data
    )
    for x, y in loader:
        x = x.to(device, net.out.weight.dtype).requires_grad_()
        loss = nn.functional.mse_loss(engine(x).float(), y.to(device))
        engine.backward(loss)
        gradient = safe_get_full_grad(net.out.weight)
        engine.step()
        dist.all_reduce(total := loss.detach())
        if dist.get_rank() == 0:
            print(f"loss {total / dist.get_world_size():.6f} gradient {gradient.norm():.6f}")

    engine.save_checkpoint(args.out)
    if dist.get_rank() == 0:
        state = get_fp32_state_dict_from_zero_checkpoint(args.out)
        torch.save(state, os.path.join(args.out, "fp32.pt"))


if __name__ == "__main__":
    main()
