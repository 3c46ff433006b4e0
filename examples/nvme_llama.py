"""Trains a Llama of 1.1B parameters, whose state is 17.6 GB, in a fraction of that memory.

    zeroshard launch --ranks 2 -- python examples/nvme_llama.py FOLDER

FOLDER needs 22 GB while the job runs, and nothing stays in it. The tokens are random.
"""

import resource
import sys
import time

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import zeroshard

nvme = {"device": "nvme", "nvme_path": sys.argv[1]}
config = {
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
    "zero_optimization": {"stage": 3, "offload_optimizer": nvme, "offload_param": nvme},
}
shape = LlamaConfig(
    hidden_size=2048, intermediate_size=5632, num_hidden_layers=22, num_key_value_heads=4
)
torch.manual_seed(0)
with zeroshard.zero.Init(config_dict_or_path=config):
    model = LlamaForCausalLM(shape)
engine = zeroshard.initialize(model=model, config=config)[0]

torch.manual_seed(dist.get_rank())
tokens = torch.randint(shape.vocab_size, (1, 16), device=engine.device)
for step in range(1, 4):
    start = time.perf_counter()
    loss = engine(tokens, labels=tokens).loss
    engine.backward(loss)
    middle = time.perf_counter()
    engine.step()
    end = time.perf_counter()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss:.3f}, {end - start:.1f} s ({end - middle:.1f} s in step)")

peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux counts KiB
disk = engine.memory_report()["disk"] / 1e9
print(f"rank {dist.get_rank()}: at most {peak:.2f} GiB resident, {disk:.1f} GB on disk")
