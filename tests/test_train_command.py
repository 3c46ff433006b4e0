"""``zeroshard train`` and ``generate`` beside transformers, TRL and peft."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from ranks import DEADLINE

PROGRAM = Path(os.environ.get("CARGO_TARGET_DIR", "target"), "release/zeroshard").resolve()
pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="cargo has not built the command")

ASK = [{"role": "user", "content": "Who lends the cups?"}]
ANSWER = [{"role": "assistant", "content": "The naïve café does."}]
MORE = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "To save shelves."}]
SYSTEM = [{"role": "system", "content": "Be brief."}]
PAIRS = [
    {"prompt": "Each rank holds", "completion": " one shard of the weights."},
    {"prompt": "It gathers the re", "completion": "st."},
    {
        "prompt": "A café",
        "completion": " lends the cups, and takes them back when a layer is done.",
    },
]
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
FAMILIES = {
    "Llama": {"attention_bias": True},
    "Mistral": {"sliding_window": 4},
    "Qwen2": WINDOW | {"max_window_layers": 2},
    "Qwen3": WINDOW | {"max_window_layers": 3, "head_dim": 12, "tie_word_embeddings": True},
    "SmolLM3": WINDOW | {"no_rope_layer_interval": 2},
}


def run(*words, cwd):
    result = subprocess.run(
        [PROGRAM, *map(str, words)], cwd=cwd, capture_output=True, text=True, timeout=DEADLINE
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def template(name):
    trl = pytest.importorskip("trl")
    if not (path := Path(trl.__file__).parent / f"chat_templates/{name}.jinja").exists():
        pytest.skip(f"this TRL has no template {name}")
    return path.read_text()


def write_model(folder, family="Llama", chat=None):
    import tokenizers
    import transformers

    own = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "<|im_end|>", "<|im_start|>"]
    own.train_from_iterator([json.dumps([PAIRS, ASK, MORE])], 300, 1, False, special)
    own.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=own._tokenizer, bos_token="<s>", eos_token="<|im_end|>", chat_template=chat
    )
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "vocab_size": 300}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048}
    sizes |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    config = getattr(transformers, f"{family}Config")(**sizes, **FAMILIES[family])
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for param in model.parameters():
        param.data += 0.2 * torch.randn_like(param)
    model.generation_config.repetition_penalty = 1.3 if family == "Qwen2" else None
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def loss_of(model, tokenizer, rows):
    sums = []
    for row in rows:
        ids = torch.tensor(tokenizer(row["prompt"] + row["completion"] + "<|im_end|>").input_ids)
        prompt = tokenizer(row["prompt"]).input_ids
        start = next((at for at, token in enumerate(prompt) if token != ids[at]), len(prompt))
        logits = model(ids[None]).logits[0, start - 1 : -1]
        sums.append(torch.nn.functional.cross_entropy(logits, ids[start:], reduction="none"))
    return torch.cat(sums).mean()


def column(path, key):
    return [json.loads(line)[key] for line in path.read_text().splitlines()]


def greedy(model, tokenizer, ids):
    return model.generate(torch.tensor([ids]), max_new_tokens=16, do_sample=False)[0]


def train(folder, *more):
    (folder / "ds.json").write_text('{"optimizer": {"type": "SGD"}}')
    write_rows(folder / "rows.jsonl", PAIRS)
    flags = "rows.jsonl --model base --config ds.json --lr 0.1 --batch 3 --out out"
    run("train", *flags.split(), *more, cwd=folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_and_generates_as_in_transformers(tmp_path, family):
    import transformers

    model, tokenizer = write_model(tmp_path / "base", family)
    train(tmp_path, "--steps", 2, "--eval", write_rows(tmp_path / "held.jsonl", PAIRS[1:]))
    optimizer, losses, held = torch.optim.SGD(model.parameters(), 0.1), [], []
    for _ in range(2):
        held.append(loss_of(model, tokenizer, PAIRS[1:]).item())
        (loss := loss_of(model, tokenizer, PAIRS)).backward()
        losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    held.append(loss_of(model, tokenizer, PAIRS[1:]).item())
    assert column(tmp_path / "out/metrics.jsonl", "loss") == pytest.approx(losses, rel=2e-5)
    assert column(tmp_path / "out/eval_metrics.jsonl", "loss") == pytest.approx(held, rel=2e-5)
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out/model")
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), atol=1e-5, rtol=0)
    want = greedy(trained, tokenizer, tokenizer("Each rank holds one").input_ids)
    got = run("generate", "out", "Each rank holds one", "--max-tokens", 16, cwd=tmp_path)
    assert got.split() == tokenizer.decode(want, skip_special_tokens=True).split()


def test_an_adapter_opens_in_peft_and_one_of_pefts_generates(tmp_path):
    import peft

    model, tokenizer = write_model(tmp_path / "base", "Qwen3", template("smollm2"))
    train(tmp_path, "--lora", 4, "--steps", 1, "--eval", "rows.jsonl")
    first = loss_of(model, tokenizer, PAIRS).item()
    # The second step must follow peft's from the same adapters.
    twin = peft.PeftModel.from_pretrained(model, tmp_path / "out/model", is_trainable=True)
    (loss := loss_of(twin, tokenizer, PAIRS)).backward()
    torch.optim.SGD([p for p in twin.parameters() if p.requires_grad], 0.1).step()
    run("train", "rows.jsonl", "--out", "out", "--resume", "--steps", 2, "--ranks", 3, cwd=tmp_path)
    losses = [first, loss.item(), loss_of(twin, tokenizer, PAIRS).item()]
    assert column(tmp_path / "out/eval_metrics.jsonl", "loss") == pytest.approx(losses, rel=2e-5)
    opened = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out/model")
    assert loss_of(opened, tokenizer, PAIRS).item() == pytest.approx(losses[2], rel=2e-5)

    own = peft.LoraConfig(r=3, lora_alpha=5, use_rslora=True, init_lora_weights=False)
    theirs = peft.get_peft_model(opened.unload(), own)
    theirs.save_pretrained(tmp_path / "theirs")
    ids = tokenizer.apply_chat_template(SYSTEM + ASK, add_generation_prompt=True)["input_ids"]
    for folder, adapted in ("out/model", twin), ("theirs", theirs):
        words = [folder, ASK[0]["content"], "--system", "Be brief.", "--max-tokens", 16]
        want = greedy(adapted, tokenizer, ids)[len(ids) :]
        got = run("generate", *words, cwd=tmp_path)
        assert got.split() == tokenizer.decode(want, skip_special_tokens=True).split()


def ours(folder, rows, *more):
    write_rows(folder / "rows.jsonl", rows)
    lines = run("train", "rows.jsonl", "--model", "base", "--print-tokens", *more, cwd=folder)
    return [[tuple(pair) for pair in json.loads(line)] for line in lines.splitlines()]


def trls(folder, model, tokenizer, rows, **options):
    import datasets
    import trl

    config = trl.SFTConfig(folder / "trl", use_cpu=True, bf16=False, report_to=[], **options)
    data = datasets.Dataset.from_list(rows)
    data = trl.SFTTrainer(
        model, config, train_dataset=data, processing_class=tokenizer
    ).train_dataset
    pairs = (zip(row["input_ids"], row["labels"], strict=True) for row in data)
    return [[(token, label != -100) for token, label in row] for row in pairs]


CALL = {"name": "lend", "arguments": {"what": "<cups> & é", "count": 2.5, "all": [True, None]}}
TOOLS = json.dumps([{"type": "function", "function": {"name": "lend", "description": "Lends."}}])


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "qwen3", "llama3_2", "mistral"])
def test_tokens_and_masks_are_those_of_trl(tmp_path, name):
    model, tokenizer = write_model(tmp_path / "base", chat=template(name))
    chats = [{"prompt": ASK, "completion": ANSWER}, {"prompt": SYSTEM + ASK + ANSWER + MORE[:1]}]
    chats[1]["completion"] = MORE[1:]
    for rows in [{"text": "A café."}, {"text": "Done.<|im_end|>"}], PAIRS, chats:
        assert ours(tmp_path, rows) == trls(tmp_path, model, tokenizer, rows)
    cut = trls(tmp_path, model, tokenizer, PAIRS, max_length=14)
    assert ours(tmp_path, PAIRS, "--seq-len", 14) == cut != ours(tmp_path, PAIRS)

    # Each answer of a chat is trained as it is when the chat ends with it.
    first = {"prompt": SYSTEM + ASK, "completion": ANSWER}
    early, late = trls(tmp_path, model, tokenizer, [first, chats[1]])
    is_prefix = [token for token, _ in early] == [token for token, _ in late[: len(early)]]
    want = [early + late[len(early) :]] if is_prefix else [early, late]
    messages = SYSTEM + ASK + ANSWER + MORE
    roles = {"system": "system", "user": "human", "assistant": "gpt"}
    shared = [{"from": roles[each["role"]], "value": each["content"]} for each in messages]
    alpaca = {"system": "Be brief.", "history": [[each["content"] for each in ASK + ANSWER]]}
    alpaca |= {"instruction": "Why?", "input": "", "output": "To save shelves.", "text": "unused"}
    for row in {"messages": messages}, {"conversations": shared}, alpaca:
        assert ours(tmp_path, [row]) == want


@pytest.mark.parametrize("name", ["qwen2_5_training", "qwen3_training", "llama3_1_training"])
def test_a_template_that_marks_its_answers_is_followed(tmp_path, name):
    tokenizer = write_model(tmp_path / "base", chat=template(name))[1]
    called = [{"role": "assistant", "content": "", "tool_calls": [{"function": CALL}]}]
    messages = ASK + called + [{"role": "tool", "content": "done"}] + ANSWER + MORE
    want = tokenizer.apply_chat_template(
        messages, tools=json.loads(TOOLS), return_dict=True, return_assistant_tokens_mask=True
    )
    want = list(zip(want["input_ids"], map(bool, want["assistant_masks"]), strict=True))
    assert ours(tmp_path, [{"messages": messages, "tools": TOOLS}], "--seq-len", 2048) == [want]
