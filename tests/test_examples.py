"""The examples, started as their headers say, at a small size."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ON_GPU
from ranks import DEADLINE, LAUNCH

pytestmark = pytest.mark.skipif(ON_GPU, reason="these jobs use more ranks than there may be GPUs")

ROOT = Path(__file__).parent.parent


def launch(ranks, *command):
    command = list(map(str, [*LAUNCH, ranks, "--", *command]))
    result = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def logged_losses(output):
    return {
        int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss ([\d.]+)", output)
    }


def test_the_pytorch_loop_learns_and_resumes(tmp_path):
    command = [sys.executable, ROOT / "examples/pytorch_loop.py", tmp_path, "--epochs"]
    assert list(logged_losses(launch(2, *command, 1))) == [16, 32]
    output = launch(1, *command, 4)
    assert min(logged_losses(output)) == 48
    assert float(re.search(r"accuracy after 224 steps: ([\d.]+)", output)[1]) > 0.95


def test_the_trainer_fine_tunes_an_adapter(tmp_path):
    import tokenizers
    import transformers
    from safetensors.torch import load_file

    text = "the quick brown fox jumps over the lazy dog "
    words = {word: index for index, word in enumerate(dict.fromkeys(text.split()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "the"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="the")
    tokenizer.save_pretrained(tmp_path / "base")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 8}
    transformers.set_seed(0)
    config = transformers.LlamaConfig(num_attention_heads=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "base")
    (tmp_path / "text").write_text(text * 100)

    script, out = ROOT / "examples/trainer_lora.py", tmp_path / "out"
    launch(2, sys.executable, script, tmp_path / "text", out, "--model", tmp_path / "base")
    history = json.loads((out / "checkpoint-20/trainer_state.json").read_text())["log_history"]
    assert history[-1]["loss"] < history[0]["loss"] - 0.01
    adapter = load_file(out / "adapter_model.safetensors")
    assert len(adapter) == 28 and all("lora" in key and w.any() for key, w in adapter.items())


def test_the_burn_model_learns_and_resumes(tmp_path):
    program = Path(os.getenv("CARGO_TARGET_DIR", ROOT / "target"), "release/examples/residual_mlp")
    if not program.exists():
        pytest.skip("the Burn example is not built; scripts/test builds it")
    first, second = (logged_losses(launch(n, program, tmp_path, k)) for n, k in [(2, 50), (3, 200)])
    assert (list(first), list(second)) == ([50], [100, 150, 200])
    assert second[200] < first[50] / 2
