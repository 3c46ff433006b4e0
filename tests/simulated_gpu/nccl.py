"""A backend called ``nccl`` that moves copies of the tensors over gloo.

As with NCCL, a collective runs on its group's stream after what the current stream has queued, the
host doesn't wait for it, and its tensors stay allocated until ``wait``. Gloo's result is fetched
when something waits for the collective, so that is where a rank blocks for the others.
"""

import ctypes
import functools
import inspect
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from . import driver, order
from .memory import Span, device
from .order import Violation, host

_UNSUPPORTED = (torch.int16, torch.uint16, torch.complex64, torch.complex128)
_COMBINE = {
    dist.ReduceOp.MAX: torch.maximum,
    dist.ReduceOp.MIN: torch.minimum,
    dist.ReduceOp.PRODUCT: torch.mul,
}
# In the order in which they were issued.
_unfinished = []


def _span(tensor, written):
    return Span(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes, written)


def _on_host(tensor):
    """The same memory, unseen by the simulation."""
    if not tensor.numel():
        return torch.empty(0, dtype=tensor.dtype, device="cpu")
    raw = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return torch.frombuffer(raw, dtype=tensor.dtype)


class _Plain:
    """Keeps the caller's modes and tensor subclasses out of the backend, as they are in C++."""

    def __enter__(self):
        c = torch._C
        self._guards = [c.DisableTorchFunction(), c._DisableTorchDispatch(), c._DisableFuncTorch()]
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error):
        for guard in reversed(self._guards):
            guard.__exit__(*error)


class _Collective:
    def __init__(self, entry, stream, tensors, spans, finish):
        self.entry, self.stream, self.clock, self.spans = entry, stream, stream.clock(), spans
        self.tensors, self._finish = tensors, finish
        _unfinished.append(self)

    def finish(self):
        if self in _unfinished:
            _unfinished.remove(self)
            finish, self._finish = self._finish, None
            with _Plain():
                finish()


def _finish_within(clock):
    for collective in [each for each in _unfinished if each.entry.is_in(clock)]:
        collective.finish()


class Work(dist.Work):
    def __init__(self, collective, outputs, gpu):
        super().__init__()
        self._collective, self._outputs, self._gpu = collective, outputs, gpu

    def wait(self, timeout=timedelta(0)):
        clock = self._collective.clock
        _finish_within(clock)
        with driver.entered():
            order.current_stream(self._gpu).wait(clock, f"wait for {self._collective.entry.name}")
            if timeout:
                host.synchronize(clock, "Work.wait with a timeout")
        self._collective.tensors = self._outputs = []
        return True

    def synchronize(self):
        self.wait()

    def block_current_stream(self):
        self.wait()

    def is_completed(self):
        with driver.entered():
            return host.query(self._collective.clock)

    def result(self):
        return self._outputs

    def get_future(self):
        """Unlike NCCL's, it makes the current stream wait at once."""
        future, outputs = torch.futures.Future(), self._outputs
        self.wait()
        future.set_result(outputs)
        return future

    def __del__(self):
        # NCCL's watchdog keeps the tensors of a collective that nobody waits for until it ends.
        for tensor in self._collective.tensors:
            device.record_stream(tensor.data_ptr(), self._collective.stream)


class Nccl(c10d.Backend):
    class Options(c10d.Backend.Options):
        def __init__(self, is_high_priority_stream=False):
            super().__init__("nccl")
            self.is_high_priority_stream = is_high_priority_stream

    def __init__(self, store, rank, size, options):
        super().__init__(rank, size)
        self._options, self._stream, self._gpu = options, order.collective_stream(), None
        self._gloo = dist.ProcessGroupGloo(store, rank, size, options._timeout)
        _backends.append(self)

    @property
    def options(self):
        return self._options

    def getBackendName(self):
        return "nccl"

    def set_timeout(self, timeout):
        self._options._timeout = timeout
        self._gloo.set_timeout(timeout)

    def _issue(self, name, inputs, outputs, opts, start, passes=1):
        """``start`` takes host copies of ``inputs``, and returns gloo's work and a function that
        gives the values of ``outputs``."""
        with _Plain():
            tensors = [tensor.detach() for tensor in inputs + outputs]
            self._check(name, tensors)
            spans = [_span(t, at >= len(inputs)) for at, t in enumerate(tensors) if t.numel()]
            for earlier in list(_unfinished):
                if any(a.written and a.meets(b) for a in earlier.spans for b in spans):
                    earlier.finish()
            size = max(sum(t.nbytes for t in side) for side in (inputs, outputs))
            facts = {"dtype": tensors[0].dtype, "bytes": size, "ranks": self.size()}
            facts["wire_bytes"] = passes * size * (self.size() - 1) / self.size()
            with driver.entered():
                self._stream.wait(order.current_stream(self._gpu).clock())
                entry = self._stream.enqueue("collective", name, **facts)
                device.use(entry, spans)
            work, values = start(*[_on_host(tensor).clone() for tensor in tensors[: len(inputs)]])
            targets = [_on_host(tensor) for tensor in tensors[len(inputs) :]]
            blocks = [device.block_at(target.data_ptr()) for target in targets]

        def finish():
            work.wait()
            for target, block, value in zip(targets, blocks, values(), strict=False):
                # Resizing a storage frees its memory, whoever holds the tensor.
                if block and device.block_at(target.data_ptr()) is block:
                    target.view(torch.uint8).copy_(value.view(torch.uint8))

        collective = _Collective(entry, self._stream, tensors, spans, finish)
        handle = Work(collective, tensors[len(inputs) :], self._gpu)
        if not opts.asyncOp:
            handle.wait()
        return handle

    def _check(self, name, tensors):
        self._gpu = self._gpu or next((t.device for t in tensors if t.is_cuda), None)
        for tensor in tensors:
            if tensor.device != self._gpu:
                details = f"{name} got a tensor on {tensor.device}, in a group on {self._gpu}"
                raise Violation("mixed devices", details)
            if not tensor.is_contiguous():
                raise ValueError("Tensors must be contiguous")
            if tensor.dtype != tensors[0].dtype or tensor.dtype in _UNSUPPORTED:
                raise TypeError(f"NCCL can't do {name} with {[t.dtype for t in tensors]}")

    def _gathering(self, part):
        """Starts sending ``part`` to all ranks. Returns the work, and a row for each rank."""
        rows = part.new_empty(self.size(), len(part))
        raw = [row.view(torch.uint8) for row in rows] if len(part) else list(rows)
        return self._gloo.allgather([raw], [part.view(torch.uint8) if len(part) else part]), rows

    def _reducing(self, part, op, share=slice(None)):
        """Adds in rank order, and rounds after each addition as a ring does."""
        work, rows = self._gathering(part)
        # The options die with the call, so they are read now.
        combine, factor = _COMBINE.get(op.op, torch.add), 1
        if op.op in (dist.ReduceOp.AVG, dist.ReduceOp.PREMUL_SUM):
            factor = 1 / self.size() if op.op == dist.ReduceOp.AVG else op.factor

        def values():
            terms = rows[:, share] if factor == 1 else rows[:, share] * factor
            return [functools.reduce(combine, terms).to(part.dtype).contiguous()]

        return work, values

    def allreduce(self, tensors, opts):
        def start(part):
            return self._reducing(part, opts.reduceOp)

        return self._issue("all_reduce", tensors, tensors, opts, start, passes=2)

    def reduce(self, tensors, opts):
        def start(part):
            return self._reducing(part, opts.reduceOp)

        outputs = tensors if opts.rootRank == self.rank() else []
        return self._issue("reduce", tensors, outputs, opts, start)

    def reduce_scatter_single(self, output, input, opts):
        return self.reduce_scatter([output], [[input]], opts)

    def reduce_scatter(self, outputs, inputs, opts):
        length = outputs[0].numel()
        if sum(tensor.numel() for tensor in inputs[0]) != length * self.size():
            raise ValueError("input tensor must be the same size as output size times world size")

        def start(*parts):
            share = slice(self.rank() * length, (self.rank() + 1) * length)
            return self._reducing(torch.cat(parts), opts.reduceOp, share)

        return self._issue("reduce_scatter", inputs[0], outputs, opts, start)

    def all_gather_single(self, output, input, opts):
        return self.allgather([[output]], [input], opts)

    def allgather(self, outputs, inputs, opts):
        if sum(tensor.numel() for tensor in outputs[0]) != inputs[0].numel() * self.size():
            raise ValueError("output tensor size must be equal to world_size times input size")

        def start(part):
            work, rows = self._gathering(part)
            return work, lambda: rows.view(len(outputs[0]), -1 if len(part) else 0)

        return self._issue("all_gather", inputs, outputs[0], opts, start)

    # The functional collectives call these, with one tensor as a rule.
    def all_gather_single_coalesced(self, outputs, inputs, opts):
        [output], [input] = outputs, inputs
        return self.all_gather_single(output, input, opts)

    def reduce_scatter_single_coalesced(self, outputs, inputs, opts):
        [output], [input] = outputs, inputs
        return self.reduce_scatter_single(output, input, opts)

    def broadcast(self, tensors, opts):
        def start(part):
            (work, rows), root = self._gathering(part), opts.rootRank
            return work, lambda: [rows[root]]

        outputs = [] if opts.rootRank == self.rank() else tensors
        return self._issue("broadcast", tensors, outputs, opts, start)

    def all_to_all_single(self, output, input, output_sizes, input_sizes, opts):
        def start(part):
            result = part.new_empty(output.shape)
            sizes = (output_sizes, input_sizes)
            work = self._gloo.alltoall_base(result, part.view(input.shape), *sizes)
            return work, lambda: [result.view(-1)]

        return self._issue("all_to_all", [input], [output], opts, start)

    def barrier(self, opts):
        work = self.allreduce([torch.zeros(1, device=self._gpu or "cuda")], c10d.AllreduceOptions())
        work.wait(self._options._timeout)
        return work


# A group holds only the C++ half of its backend.
_backends = []


def _create(group, _options):
    options = Nccl.Options()
    options._timeout = group.timeout
    backend = Nccl(group.store, group.group_rank, group.group_size, options)
    backend._gpu = group.process_group.bound_device_id
    return backend


def register():
    for method in filter(inspect.isfunction, [*vars(Nccl).values(), *vars(Work).values()]):
        driver.untraced(method)
    kind = dist.ProcessGroup.BackendType.NCCL
    dist.Backend.register_backend("nccl", _create, True, ["cuda"], _backend_type=kind)
    host.on_progress.append(lambda: _finish_within(host.clock))
