"""The manual's snippets run, its links lead somewhere, and its list of public names is complete.

Its Rust snippets are doctests of zeroshard-burn.
"""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ranks import on_ranks
from test_trainer import llama
from twins import DEVICE, SGD, rank, shared_folder, tokens

import zeroshard

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def snippets(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    found = ((page, pattern.findall(path.read_text())) for page, path in PAGES.items())
    return [(page, nth, text) for page, texts in found for nth, text in enumerate(texts)]


def names_in_scope(snippet):
    """What the manual takes for granted: a model, data and a config, and an engine made of them."""
    import transformers

    ids = tokens(128, 8, seed=0)
    names = {
        "zeroshard": zeroshard,
        "torch": torch,
        "LlamaConfig": transformers.LlamaConfig,
        "LlamaForCausalLM": transformers.LlamaForCausalLM,
        "build": llama,
        "model": llama(),
        "folder": "pretrained",
        "dataset": [{"input_ids": row, "labels": row} for row in ids.cpu()],
        "batch": {"input_ids": ids[:2], "labels": ids[:2]},
        "config": {"zero_optimization": {"stage": 3}, "optimizer": SGD},
    }
    if rank() == 0:
        names["model"].save_pretrained("pretrained")
        Path("ds_config.json").write_text((ROOT / "examples/ds_config.json").read_text())
    torch.distributed.barrier()
    if "initialize" not in snippet and "Trainer" not in snippet:
        names["engine"] = zeroshard.initialize(model=names["model"], config=names["config"])[0]
    return names


@pytest.mark.parametrize(
    ("page", "snippet"), [pytest.param(p, s, id=f"{p}-{n}") for p, n, s in snippets("python")]
)
@on_ranks(2)
def test_a_python_snippet_runs(page, snippet):
    commands = re.findall(
        r"^zeroshard (?:inspect|export) saves[^#\n]*", PAGES[page].read_text(), re.M
    )
    with shared_folder() as folder:
        os.chdir(folder)
        try:
            names = names_in_scope(snippet)
            exec(snippet, names)
            engine = names["trainer"].engine if "trainer" in names else names["engine"]
            engine.wait_for_checkpoint()
            assert engine(**names["batch"]).loss.isfinite() and engine.device.type == DEVICE
            assert engine.global_steps > 0 or not re.search(r"\.(step|train)\(", snippet)
            for command in commands if rank() == 0 else ():
                subprocess.run([sys.executable, "-m", *command.split()], check=True)
        finally:
            os.chdir(ROOT)


def test_every_config_is_read_with_no_warning(tmp_path):
    assert len(snippets("json")) >= 4
    for page, _, text in snippets("json"):
        (tmp_path / "config.json").write_text(text)
        plan = ["plan", "--config", tmp_path / "config.json", "--ranks", "2", "--params", "1e6"]
        result = subprocess.run([sys.executable, "-m", "zeroshard", *plan], capture_output=True)
        assert (result.returncode, result.stderr) == (0, b""), page


def test_links_lead_to_files_and_headings():
    for path in PAGES.values():
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)", path.read_text()):
            page = path.parent / (target or path.name)
            assert page.exists(), f"{path.name} links to {target}"
            headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.M) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{path.name} links to {target}#{anchor}"


@pytest.mark.parametrize("line", ["train docs --steps 3", "generate --help"])
def test_the_packages_command_says_where_the_trainer_is(line):
    result = subprocess.run([sys.executable, "-m", "zeroshard", *line.split()], capture_output=True)
    assert result.returncode == 1 and b"cargo install" in result.stderr


@on_ranks(1)
def test_the_list_of_public_names_is_complete():
    modules, members, rust = re.split(r"\| `Engine` \| Names|## Rust", PAGES["api.md"].read_text())

    def listed(text):
        return set(re.findall(r"`(\w+)`", "".join(re.findall(r"\|[^|\n]*\|$", text, re.M))))

    for module, row in re.findall(r"^\| `([\w.]+)` (.*)$", modules, re.M):
        assert set(importlib.import_module(module).__all__) == listed(row)
    engine = zeroshard.initialize(model=torch.nn.Linear(1, 1), config={})[0]
    own = {name for name in dir(engine) if name[0] != "_"} - set(dir(torch.nn.Module()))
    assert listed(members) - set(dir(torch.nn.Module())) == own
    exports = re.findall(
        r"pub use ([^;]*)", (ROOT / "crates/zeroshard-burn/src/lib.rs").read_text()
    )
    ops = (ROOT / "crates/zeroshard-burn/src/ops/mod.rs").read_text()
    ops = re.findall(r"\w+", " ".join(re.findall(r"^pub (?:use \w+::|fn )([^;(]*)", ops, re.M)))
    assert {*re.findall(r"\b[A-Z]\w+", " ".join(exports)), "ops", *ops} == listed(rust)
