"""The simulated GPU computes what the CPU does, catches planted bugs, and passes their fixes."""

import copy
import io
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from models import hugging_face
from ranks import on_ranks
from simulated_gpu import Recorder
from torch import nn
from twins import mlp, rank

on_two_gpus = on_ranks(2, simulated=True)
with_and_without_bug = pytest.mark.parametrize("bug", [False, True], ids=["right", "planted"])


def caught(bug, kind):
    return pytest.raises(RuntimeError, match=f"simulated GPU: {kind}") if bug else nullcontext()


def ones(count=4, **options):
    return torch.ones(count, device="cuda", **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["mlp", "convolution", "llama"])
@on_two_gpus
def test_training_equals_the_cpus(kind, dtype):
    torch.manual_seed(0)
    if kind == "llama":
        start, batch = hugging_face("llama").to(dtype), torch.randint(32, (2, 7))
    else:
        layers = [nn.Conv2d(2, 2, 1, groups=2), nn.BatchNorm2d(2)] if kind == "convolution" else []
        start, batch = nn.Sequential(*layers, mlp()).to(dtype), torch.randn(3, 2, 4, 7).to(dtype)
    results = []
    for device in ("cpu", "cuda"):
        model, x = copy.deepcopy(start).to(device), batch.to(device)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(2):
            loss = model(x, labels=x).loss if kind == "llama" else model(x).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)
            optimizer.step()
        assert {p.grad.device.type for p in model.parameters()} == {device}
        results.append([loss.item(), *(p.tolist() for p in model.parameters())])
    assert results[0] == results[1]


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@on_two_gpus
def test_recurrent_layers_follow_the_cpus(kind):
    layer, x = getattr(nn, kind)(3, 4), torch.randn(5, 2, 3)
    want, got = (
        torch.autograd.grad(layer.to(device)(x.to(device))[0].sum(), list(layer.parameters()))
        for device in ("cpu", "cuda")
    )
    torch.testing.assert_close(got, want, check_device=False)


@on_two_gpus
def test_tensors_are_plain_and_on_the_ranks_gpu():
    tensor = torch.arange(8.0, device="cuda")
    assert type(tensor) is torch.Tensor and tensor.device == torch.device("cuda", rank())
    part = tensor.new_empty(0).set_(tensor.untyped_storage()[8:16], 0, (2,), (1,))
    param = nn.Parameter(torch.zeros(2))
    param.data = part
    param.data.neg_()
    torch.save(copy.deepcopy(tensor), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert loaded.is_cuda and loaded.tolist() == [0, 1, -2, -3, 4, 5, 6, 7]
    assert torch.add(part, 1, out=tensor.new_empty(0)).tolist() == [-1, -2]
    assert torch.empty(1, device="cuda").isnan().item()
    tensor.untyped_storage().resize_(0)
    with caught(True, "illegal memory access"):
        tensor + 1


@on_two_gpus
def test_the_gpu_has_a_generator_of_its_own():
    torch.manual_seed(1)
    on_host, on_gpu = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = torch.dropout(ones(64), 0.5, True)
    assert torch.equal(torch.get_rng_state(), on_host)
    assert not torch.equal(torch.dropout(ones(64), 0.5, True), first)
    torch.cuda.set_rng_state(on_gpu)
    assert torch.equal(torch.dropout(ones(64), 0.5, True), first)


@on_two_gpus
def test_mixed_devices_raise():
    other = torch.ones(4, device=f"cuda:{1 - rank()}")
    for mistake in (
        lambda: ones() + torch.ones(4),
        lambda: ones() + other,
        lambda: torch.cat([ones(), torch.ones(4)]),
        lambda: torch.ones(()).add_(ones().sum()),
        lambda: torch._foreach_add_([ones()], [torch.ones(4)]),
        lambda: dist.all_gather_single(ones(8), torch.ones(4)),
    ):
        with caught(True, "mixed devices"):
            mistake()
    assert (other.to("cuda") * torch.tensor(2.0))[torch.tensor([0])].item() == 2


@with_and_without_bug
@pytest.mark.parametrize("means", ["stream", "event", "host"])
@on_two_gpus
def test_a_read_must_wait_for_another_streams_write(means, bug):
    module, tensor = torch.get_device_module("cuda"), ones()
    side, main = module.Stream(priority=-1), module.current_stream()
    side.wait_stream(main)
    early = side.record_event()
    with module.stream(side):
        tensor.mul_(2)
    if bug:
        main.wait_event(early)
    elif means == "stream":
        main.wait_stream(side)
    elif means == "event":
        (event := module.Event()).record(side)
        event.wait()
    else:
        while not side.query():
            pass
    with caught(bug, "use before a wait"):
        assert tensor.sum().item() == 8


@with_and_without_bug
@on_two_gpus
def test_a_write_must_wait_for_another_streams_read_of_the_same_bytes(bug):
    tensor, side = ones(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        tensor[:2].sum()
    with caught(bug, "use before a wait"):
        tensor[1 if bug else 2 :].zero_()


@on_two_gpus
def test_backward_runs_on_the_stream_of_its_forward():
    weight, side = ones(requires_grad=True), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        loss = weight.sin().sum()
    torch.cuda.current_stream().wait_stream(side)
    with Recorder() as log:
        loss.backward()
    assert [k.stream for k in log.kernels if k.name == "cos"] == [f"stream {side.stream_id}"]
    assert weight.grad.tolist() == torch.ones(4).cos().tolist()


@pytest.mark.parametrize("remedy", [None, "record_stream", "wait"])
@on_two_gpus
def test_memory_must_not_be_reused_while_another_stream_has_it(remedy):
    tensor, side, main = ones(), torch.cuda.Stream(), torch.cuda.current_stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        tensor.sum()
    if remedy == "record_stream":
        tensor.record_stream(side)
    del tensor
    if remedy == "wait":
        main.wait_stream(side)
    with caught(remedy is None, "memory reused across streams"):
        ones()


@with_and_without_bug
@on_two_gpus
def test_new_memory_may_still_be_in_use_on_the_stream_that_allocated_it(bug):
    ones().sum()
    fresh, side = torch.empty(4, device="cuda"), torch.cuda.Stream()
    if not bug:
        side.wait_stream(torch.cuda.current_stream())
    with caught(bug, "memory reused across streams"), torch.cuda.stream(side):
        fresh.zero_()


@with_and_without_bug
@on_two_gpus
def test_the_host_must_wait_for_a_download(bug):
    target = torch.zeros(4, pin_memory=True)
    target.copy_(ones(), non_blocking=True)
    assert target.is_pinned() and target.to("cuda", non_blocking=True).is_cuda
    if not bug:
        torch.cuda.synchronize()
    assert (target.numpy() == 1).all() != bug
    with caught(bug, "host use before a wait"):
        target.sum()
        torch.cuda.synchronize()
    assert target.tolist() == [1] * 4


@with_and_without_bug
@on_two_gpus
def test_the_host_must_not_write_to_what_is_being_uploaded(bug):
    source, runtime = torch.ones(4), torch.cuda.cudart()
    array = source.numpy()
    torch.cuda.check_error(runtime.cudaHostRegister(source.data_ptr(), source.nbytes, 0))
    assert runtime.cudaHostRegister(source.data_ptr(), 4, 0) != 0
    source.to("cuda", non_blocking=True)
    if not bug:
        torch.cuda.current_stream().synchronize()
    with caught(bug, "host use before a wait"):
        array[0] = 2
        torch.cuda.synchronize()
    torch.cuda.check_error(runtime.cudaHostUnregister(source.data_ptr()))


@pytest.mark.parametrize("async_op", [False, True])
@on_two_gpus
def test_collectives_give_the_right_values(async_op):
    def after(collective, *tensors, **options):
        if work := collective(*tensors, **options, async_op=async_op):
            work.wait()
        return tensors[0].tolist()

    def own():
        return torch.tensor([1, 2], dtype=torch.bfloat16, device="cuda") + 2 * rank()

    for group in (None, dist.new_group(backend="nccl")):
        whole = own().repeat(2)
        assert after(dist.all_gather_single, whole, whole.chunk(2)[rank()], group=group) == [
            1,
            2,
            3,
            4,
        ]
        assert after(dist.reduce_scatter_single, own()[:1], own(), group=group) == [4 + 2 * rank()]
        assert after(dist.all_reduce, own(), op=dist.ReduceOp.AVG, group=group) == [2, 3]
        assert after(dist.all_reduce, own(), op=dist.ReduceOp.MAX, group=group) == [3, 4]
        assert after(dist.broadcast, own(), src=1, group=group) == [3, 4]
        assert after(dist.reduce, own(), dst=0, group=group) == [[4, 6], [3, 4]][rank()]
        dist.barrier(group)
    group.reduce(tensor := own(), 1).wait()
    group.broadcast(tensor, 1).wait()
    assert tensor.tolist() == [4, 6]
    alone = [dist.new_group([member]) for member in range(2)][rank()]
    assert after(dist.all_reduce, own(), group=alone) == own().tolist()


@with_and_without_bug
@pytest.mark.parametrize("use", ["read the output", "write the input", "another group"])
@on_two_gpus
def test_a_collectives_tensors_must_wait_for_it(use, bug):
    whole, part, other = ones(8), ones(), dist.new_group()
    work = dist.all_gather_single(whole, part, async_op=True)
    part.sum()
    if not bug:
        work.wait()
    with caught(bug, "use before a wait"):
        if use == "another group":
            dist.all_reduce(whole, group=other)
        else:
            whole.sum() if use == "read the output" else part.zero_()
    work.wait()


@on_two_gpus
def test_a_collective_keeps_its_tensors_until_the_wait():
    whole, before = ones(8), torch.cuda.memory_allocated()
    work = dist.all_gather_single(whole, ones() * rank(), async_op=True)
    assert torch.cuda.memory_allocated() == before + 512
    ones()
    work.wait()
    assert torch.cuda.memory_allocated() == before and whole.tolist() == [0] * 4 + [1] * 4


@on_two_gpus
def test_the_recorder_sees_work_waits_overlap_and_the_peak():
    part, host = ones(256), torch.empty(256, pin_memory=True)
    with Recorder() as log:
        whole = part.new_empty(2, 256).view(-1)
        part.neg_()
        work = dist.all_gather_single(whole, part, async_op=True)
        part.exp()
        work.wait()
        host.copy_(part, non_blocking=True)
        whole.sum().item()
        torch.tensor([1.0], device="cuda")
    names = ["neg_", "all_gather", "exp", "copy_", "sum", "item", "copy_"]
    assert [entry.name for entry in log.operations] == names
    assert [entry.name for entry in log.syncs] == ["item", "copy up"]
    copies = [(c.direction, c.pinned, c.bytes) for c in log.copies]
    assert copies == [("down", True, 1024), ("down", False, 4), ("up", False, 4)]
    [gather], [wait] = log.collectives, log.waits
    assert (gather.dtype, gather.bytes, gather.wire_bytes) == (torch.float32, 2048, 1024)
    assert gather.stream.startswith("nccl") and wait.stream == "default"
    assert [kernel.name for kernel in log.beside(gather)] == ["exp"]
    assert log.peak_bytes - log.start_bytes == 3072


@on_two_gpus
def test_a_foreach_operation_is_one_launch_only_for_like_tensors():
    for other, count in ((ones(), 1), (ones(8)[::2], 2), (ones(dtype=torch.bfloat16), 2)):
        targets, sources = [ones(), ones()], [ones(), other]
        with Recorder() as log:
            torch._foreach_add_(targets, sources)
        assert len(log.kernels) == count and targets[1].tolist() == [2] * 4


@on_two_gpus
def test_joining_is_one_launch_only_without_a_cast():
    parts = [ones(dtype=torch.bfloat16) for _ in range(3)]
    for dtype, count in ((torch.bfloat16, 1), (torch.float32, 3)):
        joined = torch.empty(12, dtype=dtype, device="cuda")
        with Recorder() as log:
            torch.cat(parts, out=joined)
        assert len(log.kernels) == count and joined.tolist() == [1] * 12


@on_two_gpus
def test_what_only_cudas_kernels_refuse_is_refused():
    raw, one = ones(16 * 16 + 1).to(torch.float8_e4m3fn), ones(1)
    good, shifted = raw[:-1].view(16, 16), raw[1:].view(16, 16)
    assert torch._scaled_mm(good, good.t(), one, one, out_dtype=torch.float32)[0, 0] == 16
    for left, right in ((shifted, good.t()), (good, good), (good, good[:8].t())):
        with caught(True, "CUDA refuses"):
            torch._scaled_mm(left, right, one, one, out_dtype=torch.float32)
    param = nn.Parameter(ones())
    param.grad = ones(8)[::2]
    with caught(True, "CUDA refuses"):
        torch.optim.AdamW([param], fused=True).step()


@on_two_gpus
def test_graphs_can_be_captured_whole():
    model = nn.Sequential(mlp(), nn.RMSNorm(5)).cuda()
    compiled, x = torch.compile(model, fullgraph=True, backend="aot_eager"), ones(7)
    with torch.autocast("cuda", torch.bfloat16):
        got, want = (torch.autograd.grad(f(x)[0], model[0][0].bias) for f in (compiled, model))
    torch.testing.assert_close(got, want, rtol=0.05, atol=0.01)


@on_two_gpus
def test_the_compiler_does_not_trace_the_simulation():
    from torch._dynamo.utils import counters

    def frames_seen(x):
        torch.compiler.reset()
        counters.clear()
        torch.compile(lambda: dist.all_reduce(x.nonzero()), backend="eager")()
        return counters["frames"]["total"]

    assert frames_seen(ones()) == frames_seen(torch.ones(4)) > 0


@on_two_gpus
def test_fsdp2_runs_and_overlaps():
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    plain, ids = hugging_face("llama").cuda(), torch.randint(32, (2, 7)).cuda()
    model = copy.deepcopy(plain)
    for module in [*model.model.layers, model]:
        fully_shard(module)
    for each in (plain, model):
        optimizer = torch.optim.AdamW(each.parameters(), eps=1e-3, fused=True)
        for _ in range(2):
            with Recorder() as log:
                each(ids, labels=ids).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    for got, want in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(got.full_tensor(), want.detach())
    reduces = [entry for entry in log.collectives if entry.name == "reduce_scatter"]
    assert len(reduces) == 3 and any(kernel.name == "mm" for kernel in log.beside(reduces[0]))
