"""`weights=` and `from_pretrained` at stage 3 give exactly transformers' weights."""

import pytest
import torch
import torch.distributed as dist
from models import hugging_face
from ranks import on_ranks
from safetensors.torch import load_file, save_file
from twins import assert_same_bits, config, mlp, rank

import zeroshard


def make(kind):
    import transformers as hf

    if kind == "gemma":  # whose embedding has a buffer that is never saved
        size = {"hidden_size": 16, "intermediate_size": 8, "head_dim": 8, "vocab_size": 32}
        return hf.Gemma2ForCausalLM(hf.Gemma2Config(num_hidden_layers=1, **size))
    if kind != "llava":
        return hugging_face(kind)
    size = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    vision = hf.CLIPVisionConfig(image_size=8, patch_size=4, **size)
    text = hf.LlamaConfig(vocab_size=32, **size)
    return hf.LlavaForConditionalGeneration(hf.LlavaConfig(vision_config=vision, text_config=text))


def stored(kind, folder):
    """Saving gives the files the names that the Hub has. Returns transformers' own load of them."""
    torch.manual_seed(1)
    model = make(kind)
    for param in model.parameters():
        torch.nn.init.normal_(param)
    if rank() == 0:
        model.save_pretrained(folder, max_shard_size="9kB")
    dist.barrier()
    return type(model).from_pretrained(folder)


def with_lora(model, **options):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], **options))


@pytest.mark.parametrize("device", ["meta", "cpu"])
@pytest.mark.parametrize("kind", ["mixtral", "llava", "gemma", "bert", "gpt2", "t5", "vit"])
@on_ranks(2)
def test_weights_are_renamed_and_merged_as_transformers_does(kind, device, tmp_path):
    plain = stored(kind, tmp_path)
    with torch.device(device):
        model = make(kind)
    engine = zeroshard.initialize(model=model, config=config("auto"), weights=tmp_path)[0]
    assert_same_bits(engine.state_dict(), plain.state_dict())


@pytest.mark.parametrize("kind", ["mixtral", "llava", "gemma", "bert", "gpt2", "t5", "vit"])
@on_ranks(2, standing_in=True)
def test_from_pretrained_is_sharded_all_along(kind, tmp_path):
    from library_jobs.common import start_accelerate
    from transformers.integrations import HfDeepSpeedConfig

    from zeroshard._params.construction import Construction

    start_accelerate(None)
    plain, settings, wholes, use = stored(kind, tmp_path), config("auto"), [], Construction.use

    def counting(self, *args, **options):
        use(self, *args, **options)
        wholes.append(len(self.whole))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Construction, "use", counting)
        active = HfDeepSpeedConfig(settings)
        model = type(plain).from_pretrained(tmp_path)
        del active
    assert 0 < max(wholes) <= 4
    engine = zeroshard.initialize(model=model, config=settings)[0]
    assert_same_bits(engine.state_dict(), plain.state_dict())


@pytest.mark.parametrize("device", ["meta", "cpu"])
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@on_ranks(2)
def test_a_lora_model_gets_its_base_and_fresh_adapters(kind, device, tmp_path):
    want = with_lora(stored(kind, tmp_path), modules_to_save=["lm_head"]).state_dict()
    with torch.device(device):
        base = make(kind)
    model = with_lora(base, modules_to_save=["lm_head"])
    got = zeroshard.initialize(model=model, config=config("auto"), weights=tmp_path)[0].state_dict()
    for key in [key for key in want if "lora_A" in key]:
        assert 0 < got.pop(key).abs().max() <= 0.25
        del want[key]
    assert_same_bits(got, want)


@pytest.mark.parametrize("device", ["meta", "cpu"])
@on_ranks(2)
def test_a_weight_that_the_files_lack_is_an_error(device, tmp_path):
    own = tmp_path / str(rank())
    make("mixtral").save_pretrained(tmp_path)
    dist.barrier()
    whole = load_file(tmp_path / "model.safetensors")
    for gone, message in [
        ("model.norm", r"lacks model\.norm\.weight"),
        ("lm_head", r"lacks lm_head\.weight"),
        ("1.block_sparse_moe.experts", r"lacks model\.layers\.1\.mlp\.experts"),
        ("experts.3.w1", r"gate_up_proj"),
        ("experts.3.w2", r"down_proj in shape"),
    ]:
        save_file({key: value for key, value in whole.items() if gone not in key}, own)
        with torch.device(device):
            model = make("mixtral")
        with pytest.raises(ValueError, match=message):
            zeroshard.initialize(model=model, config=config("auto"), weights=own)


@pytest.mark.parametrize("device", ["meta", "cpu"])
@on_ranks(2)
def test_a_new_head_keeps_its_values(device, tmp_path):
    torch.manual_seed(0)
    save_file((base := mlp()).state_dict(), own := tmp_path / str(rank()))
    head = torch.nn.Linear(5, 2)
    want = {k: v.clone() for k, v in base.append(head).state_dict().items()}
    with torch.device(device):
        model = mlp().append(head)
    engine = zeroshard.initialize(model=model, config=config("auto"), weights=own)[0]
    assert_same_bits(engine.state_dict(), want)
