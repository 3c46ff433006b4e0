"""What a steady step asks of a GPU, counted on the simulation beside FSDP2.

`pytest -s` shows the counts.
"""

import gc
from types import SimpleNamespace

import pytest
import torch
from ranks import on_ranks
from twins import BF16, adamw, config, mlp, mlp_loss, pair, rank, step, tokens

import zeroshard
from zeroshard._engine.parts import _placement
from zeroshard._ranks.distributed import default_device

WIDTH, VOCABULARY = 64, 256
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def llama(blocks):
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "vocab_size": VOCABULARY}
    settings = hf.LlamaConfig(num_hidden_layers=blocks, num_attention_heads=2, **sizes)
    return hf.LlamaForCausalLM(settings).cuda()


def loss_of(model, ids):
    """Given a mask and positions, transformers has no need to look at a tensor on the host."""
    mask = torch.ones(1, 1, 16, 16, dtype=torch.bool, device="cuda").tril()
    return model(ids, labels=ids, attention_mask=mask, use_cache=False).loss


def record(start):
    """The third step of a job. Memory counts from before the job began."""
    from simulated_gpu import Recorder

    gc.collect()
    ids = tokens(1, 16, seed=rank(), vocabulary=VOCABULARY)
    with Recorder() as before:
        pass
    passes, update = start()
    for _ in range(2):
        passes(ids), update()
    with Recorder() as whole:
        with Recorder() as in_passes:
            passes(ids)
        update()
    return SimpleNamespace(
        log=whole,
        operations=len(whole.operations),
        syncs=(len(in_passes.syncs), len(whole.syncs) - len(in_passes.syncs)),
        sent=sum(entry.wire_bytes for entry in whole.collectives),
        peak=whole.peak_bytes - before.start_bytes,
    )


def ours(blocks, stage, sums="fp32", **zero):
    def start():
        # As in a model of real size, only the norms' weights are under the threshold.
        keys = {"stage3_param_persistence_threshold": WIDTH} | zero
        settings = config("torch", stage, zero=keys, bf16=BF16, gradient_clipping=1)
        settings["communication_data_type"] = sums
        engine = zeroshard.initialize(model=llama(blocks), optimizer=adamw, config=settings)[0]
        return lambda ids: engine.backward(loss_of(engine, ids)), engine.step

    return record(start)


def fsdp2(blocks, stage, sums="fp32"):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    def start():
        model, policy = llama(blocks), MixedPrecisionPolicy(torch.bfloat16, DTYPES[sums])
        for block in model.model.layers:
            fully_shard(block, mp_policy=policy, reshard_after_forward=stage == 3)
        fully_shard(model, mp_policy=policy)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)

        def update():
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()

        return lambda ids: loss_of(model, ids).backward(), update

    return record(start)


@pytest.mark.parametrize(
    "blocks, stage, sums",
    [(4, 3, "fp32"), (4, 3, "bf16"), (32, 3, "fp32"), (4, 2, "fp32"), (4, 1, "fp32")],
)
@on_ranks(2, simulated=True)
def test_a_step_costs_no_more_than_fsdp2s(blocks, stage, sums):
    own, peer = ours(blocks, stage, sums), fsdp2(blocks, stage, sums)
    if rank() == 0:
        counts = [(k, getattr(own, k), getattr(peer, k)) for k in vars(own) if k != "log"]
        print(f"{blocks} blocks, stage {stage}, {sums} sums:", *counts)
    assert own.operations <= peer.operations
    assert own.syncs == (0, 1)
    assert own.sent <= peer.sent
    assert stage < 3 or own.peak <= 1.05 * peer.peak
    assert {e.dtype for e in own.log.collectives if "reduce" in e.name} == {DTYPES[sums]}


def products_beside(log, entry):
    return sum("mm" in kernel.name for kernel in log.beside(entry))


@on_ranks(2, simulated=True)
def test_gathers_go_a_block_ahead_and_sums_run_beside_a_later_block():
    log = ours(4, 3).log
    gathers = [products_beside(log, e) for e in log.collectives if "gather" in e.name]
    sums = [products_beside(log, e) for e in log.collectives if "reduce" in e.name]
    # A block has 7 products forward and 14 backward. The embedding, which is first, has none.
    assert len(gathers) == 6 + 3 and min(gathers[2:]) >= 7
    # The first block's two buckets have only the embedding's backward after them.
    assert len(sums) == 3 + 2 * 4 and min(sums[:-3]) >= 14


@on_ranks(2, simulated=True)
def test_offloaded_state_travels_beside_compute_through_pinned_memory():
    cpu = {"device": "cpu"}
    own = ours(4, 3, offload_optimizer=cpu, offload_param=cpu)
    large = [copy for copy in own.log.copies if copy.bytes > WIDTH * WIDTH]
    up, down = ([c for c in large if c.direction == way] for way in ("up", "down"))
    assert own.syncs == (0, 1) and all(copy.pinned for copy in large)
    assert len(up) == 9 and all(products_beside(own.log, copy) for copy in up[2:])
    assert len(down) == 6 and all(products_beside(own.log, copy) for copy in down[:-3])


@on_ranks(2, simulated=True)
def test_weights_go_up_while_the_host_updates_the_next_bucket():
    from simulated_gpu import Recorder

    engine, _ = pair(lambda: mlp(7, 6, 6, 5), config("torch", 3, offload=True))
    step(engine, mlp_loss, [0, 1])
    executor, progress = engine._parts.executor, []
    shards = [executor._host.weights(bucket) for bucket in executor.layout.buckets]
    old, upload = [shard.clone() for shard in shards], executor._upload

    def noting(bucket):
        progress.append([not torch.equal(a, b) for a, b in zip(shards, old, strict=True)])
        upload(bucket)

    engine.backward(mlp_loss(engine, rank()))
    executor._upload = noting
    with Recorder() as log:
        engine.step()
    assert progress[:2] == [[True, False, False], [True, True, False]]
    ups = [copy for copy in log.copies if copy.direction == "up"]
    assert len(ups) == 3 and all(copy.pinned and log.syncs[-1].tick < copy.tick for copy in ups)


@on_ranks(2, simulated=True)
def test_a_state_dict_and_an_export_cost_one_gather(tmp_path):
    from simulated_gpu import Recorder

    settings = config("torch", bf16=BF16)
    engine = zeroshard.initialize(model=llama(2), optimizer=adamw, config=settings)[0]
    elements = sum(param.numel() for param in engine.parameters())
    for call, size in [(engine.state_dict, 4), (lambda: engine.save_16bit_model(tmp_path), 2)]:
        with Recorder() as log:
            call()
        assert len(log.collectives) == 5
        assert sum(entry.bytes for entry in log.collectives) == size * elements


@on_ranks(2, simulated=True)
def test_a_skipped_step_names_the_parameter_and_the_next_also_the_rank():
    engine, _ = pair(mlp, config("torch"))
    engine.module[2].bias.register_hook(lambda grad: grad / (1 - rank()))
    for place in ("", " on rank 1"):
        step(engine, mlp_loss, [0, 1])
        assert engine.skip_reason == f"the gradient of 2.bias is not finite{place}"


@on_ranks(2, simulated=True)
def test_a_model_that_went_to_the_first_gpu_moves_to_its_ranks():
    first = {"weight": torch.empty(1, device="cuda:0")}
    device, _ = _placement(first, "auto", default_device(torch.distributed.group.WORLD))
    assert device == torch.device("cuda", rank())
