"""A contender's ranks, which take a step when they are told to and are idle otherwise.

Taking the steps of two jobs in turn exposes both to the same noise. As a program, this is one rank.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Client, Listener, wait
from pathlib import Path
from typing import Any

GPT2 = "openai-community/gpt2"
TUNED = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(64 << 30),
    "MALLOC_TOP_PAD_": str(256 << 20),
}
# The first step makes the optimizer's state, and the second is the first that starts with it.
WARM_STEPS = 2


def manual() -> str:
    return (Path(__file__).parent.parent / "docs/checkpoints.md").read_text()


@dataclass(frozen=True)
class Workload:
    # A pretrained model's name, or the arguments of a new GPT-2's config.
    model: str | dict[str, int] = GPT2
    tokens: int = 128
    ranks: int = 2
    bf16: bool = False
    tuned: bool = False
    text: str = field(default_factory=manual)


class Job:
    """Starts the ranks, and measures their memory while they build the model and warm up."""

    def __init__(
        self,
        contender: str,
        workload: Workload,
        script: Path = Path(__file__),
        prefix: Sequence[str] = (),
    ) -> None:
        env = os.environ | {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
        # DeepSpeed's own launcher sets this, and it then reduces over shared memory.
        env |= {"LOCAL_SIZE": str(workload.ranks), "CUDA_VISIBLE_DEVICES": ""}
        launch = [sys.executable, "-m", "zeroshard", "launch", "--ranks", str(workload.ranks), "--"]
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        with tempfile.TemporaryDirectory() as folder, Listener(f"{folder}/ranks") as listener:
            self._launcher = subprocess.Popen(
                [*prefix, *launch, sys.executable, script, listener.address],
                env=env | (TUNED if workload.tuned else {}),
                stdout=self._log,
                stderr=subprocess.STDOUT,
            )
            self._ranks = [listener.accept() for _ in range(workload.ranks)]
        self.losses: list[float] = []
        self._pids = self._ask((contender, vars(workload)))
        before = self._peak = memory(self._pids)
        self._ask("build", watch=True)
        for _ in range(WARM_STEPS):
            self.step(watch=True)
        self.mebibytes = (self._peak - before) / 1024

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        self._launcher.kill()
        self._launcher.wait()

    def step(self, watch: bool = False) -> float:
        """The slowest rank's seconds. Watching the memory slows the ranks down."""
        seconds, losses = zip(*self._ask("step", watch), strict=True)
        self.losses.append(statistics.mean(losses))
        return max(seconds)

    def _ask(self, message: object, watch: bool = False) -> list[Any]:
        for rank in self._ranks:
            rank.send(message)
        while watch and len(wait(self._ranks, 0)) < len(self._ranks):
            self._peak = max(self._peak, memory(self._pids))
            time.sleep(0.01)
        try:
            return [rank.recv() for rank in self._ranks]
        except (EOFError, ConnectionError):
            self._launcher.wait()
            self._log.seek(0)
            sys.exit(self._log.read())


def memory(pids: Sequence[int]) -> int:
    """The processes' summed anonymous and shared PSS, in KiB."""
    try:
        texts = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids]
    except OSError:  # a rank has failed, which its job will show
        return 0
    return sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", "".join(texts))))


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def check_losses(name: str, got: Sequence[float], want: Sequence[float], tolerance: float) -> float:
    """Returns the largest relative difference."""
    gap = max(abs(a - b) / b for a, b in zip(got, want, strict=False))
    if not gap <= tolerance:
        sys.exit(f"{name} reached the losses {got}, and not {want}")
    return gap


def serve(address: str) -> None:
    driver = Client(address)
    contender, fields = driver.recv()
    import torch
    import transformers
    from contenders import CONTENDERS
    from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

    import zeroshard

    workload = Workload(**fields)
    # What importing takes is no part of any engine's memory.
    __import__("deepspeed" if "deepspeed" in contender else "torch.distributed.fsdp")
    _ = zeroshard.initialize, transformers.LlamaForCausalLM
    zeroshard.init_distributed()
    is_pretrained = isinstance(workload.model, str)
    tokenizer = AutoTokenizer.from_pretrained(workload.model if is_pretrained else GPT2)
    ids = torch.tensor(tokenizer(workload.text).input_ids)
    driver.send(os.getpid())

    driver.recv()
    torch.manual_seed(0)
    if is_pretrained:
        model = AutoModelForCausalLM.from_pretrained(workload.model, dtype=torch.float32)
    else:
        model = GPT2LMHeadModel(GPT2Config(**workload.model))
    windows = (ids % model.config.vocab_size).unfold(0, workload.tokens + 1, workload.tokens)
    step = CONTENDERS[contender](model.eval(), workload.bf16)  # `eval` only turns dropout off
    driver.send(None)

    for batch in range(torch.distributed.get_rank(), sys.maxsize, workload.ranks):
        driver.recv()
        begin = time.perf_counter()
        loss = step(windows[batch % len(windows)][None]).item()
        driver.send((time.perf_counter() - begin, loss))


if __name__ == "__main__":
    serve(sys.argv[1])
