"""The CUDA back end with real values, and no GPU.

A step is rewritten and cut up as for CUDA. Then it runs on CPU tensors: fstep's kernels in Triton's
interpreter, and Inductor's parts as they were traced.
"""

import ctypes
import dataclasses
import importlib.util
from collections import Counter

import numpy as np
import pytest
import torch
from torch import fx
from torch.overrides import TorchFunctionMode

import fstep
from fstep.compiler import barrier
from fstep.compiler.backends.cuda import backend, split
from fstep.compiler.backends.cuda.multi_tensor import launcher
from fstep.compiler.capture import rng, trace
from fstep.compiler.capture.arguments import scan
from fstep.compiler.rng import opaque, philox
from fstep.compiler.runtime import jit
from tests.support import interpret

CPU, META = torch.device("cpu"), torch.device("meta")

needs_interpreter = [
    pytest.mark.skipif(
        torch.cuda.is_available() or not importlib.util.find_spec("triton"),
        reason="needs Triton's interpreter, which is on only where there is no GPU",
    ),
    pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:::triton"),  # From NumPy.
]


def interpret_kernels(monkeypatch):
    """Returns a counter of "launches". The interpreter lacks libdevice, so torch stands in."""
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    def from_torch(function):
        def call(*args):
            widest = max(args, key=lambda x: len(x.shape))
            data = function(*(torch.from_numpy(np.array(x.handle.data)) for x in args)).numpy()
            return tl.tensor(interpreter.TensorHandle(data, widest.dtype), widest.type)

        return call

    for name in [name for name in dir(libdevice) if callable(getattr(torch, name, None))]:
        monkeypatch.setattr(libdevice, name, from_torch(getattr(torch, name)))
    monkeypatch.setattr(libdevice, "nearbyint", from_torch(torch.round))

    def rounded(data, source, target, mode):
        """Its own conversion to bf16 cuts digits off, where a GPU rounds to the nearest."""
        if target != tl.bfloat16:
            return convert(data, source, target, mode)
        return torch.from_numpy(np.array(data)).bfloat16().view(torch.uint16).numpy()

    def binary_op(builder, a, b, op):
        """It takes a comparison of two float scalars for a float."""
        result = apply(builder, a, b, op)
        result.dtype = tl.int1 if result.data.dtype == bool else result.dtype
        return result

    convert, apply = interpreter._convert_float, interpreter.InterpreterBuilder.binary_op
    monkeypatch.setattr(interpreter.InterpreterBuilder, "binary_op", binary_op)
    monkeypatch.setattr(interpreter, "_convert_float", rounded)

    def counted(source, records):
        def run(*args):
            counts["launches"] += 1
            kernel(*args)

        kernel = compiled(source, records)
        return run

    counts, compiled = Counter(), launcher._compiled
    monkeypatch.setattr(launcher, "_compiled", counted)
    monkeypatch.setattr(launcher, "upload", lambda tensor, device: tensor)
    return counts


def cpu_as_device(monkeypatch, *, inductor=False):
    """All of a step is on the device. Returns a counter of "launches" and Inductor's "parts"."""
    counts, mark = _through_the_cuda_back_end(monkeypatch, inductor), barrier.mark
    monkeypatch.setattr(split, "accelerators_in", lambda graph: {CPU})
    monkeypatch.setattr(split, "_remote_nodes", lambda graph, aliases: set(graph.nodes))
    monkeypatch.setattr(barrier, "mark", lambda gradients, checks: mark(gradients, []))
    return counts


def meta_as_device(monkeypatch):
    """A step is traced with `meta` for its GPU, so that it has a host and a device, and Philox
    for that one's generator. The counter also has the "captures" and "replays"."""

    def to_meta(leaf):
        return leaf.to(META) if isinstance(leaf, torch.Tensor) else leaf

    def capture(function, call, *rest):
        state = fstep.tree.map(to_meta, call.state)
        state = state.replace(step=call.state.step, rng=call.state.rng)
        scan((batch := fstep.tree.map(to_meta, call.batch), call.options), leaves := [], [])
        call = dataclasses.replace(call, state=state, batch=batch, leaves=leaves)
        return real_capture(function, call, *rest)

    def states(key, devices):
        seed = key.step * 1000 + key.stream
        return [*real_states(key, [CPU]), torch.stack([seed, 0 * seed]).view(torch.uint8)]

    def call_on_cpu(self, values):
        with _OnCpu():
            return real_call(self, values)

    counts = _through_the_cuda_back_end(monkeypatch, inductor=False)
    real_capture, real_states = jit.capture, opaque.traced_states
    real_call = backend.CudaCode.__call__
    monkeypatch.setattr(jit, "capture", capture)
    monkeypatch.setattr(jit, "GraphPool", lambda: GraphPool(counts))
    monkeypatch.setattr(backend.CudaCode, "__call__", call_on_cpu)
    monkeypatch.setattr(trace, "generator_devices", lambda tensors: [CPU, META])
    monkeypatch.setattr(opaque, "traced_states", states)
    monkeypatch.setattr(rng, "_is_nvidias", META.__eq__)
    monkeypatch.setattr(philox, "threads_for", lambda size, device: 256)
    return counts


def _through_the_cuda_back_end(monkeypatch, inductor):
    def compile_part(self, module, context):
        counts["parts"] += 1
        return (real_compile if inductor else interpret)(self, module, context)

    counts, real_compile = interpret_kernels(monkeypatch), backend.InductorBackend.compile
    monkeypatch.setattr(
        backend.CudaBackend, "accepts", lambda _, graph, options: split.can_split(graph)
    )
    monkeypatch.setattr(backend.InductorBackend, "compile", compile_part)
    return counts


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        args, kwargs = fx.node.map_aggregate(
            (args, kwargs or {}), lambda x: CPU if isinstance(x, torch.device) else x
        )
        return function(*args, **kwargs)


class GraphPool:
    """A capture is tied to addresses, as a real one is."""

    def __init__(self, counts):
        self._counts = counts

    def warm_up(self, kernels, inputs, device):
        return kernels(inputs)

    def capture(self, kernels, inputs, seeds, device):
        self._counts["captures"] += 1
        inputs, outputs = list(map(_by_address, inputs)), []

        def replay(seeds):
            self._counts["replays"] += 1
            results = kernels(inputs)
            outputs[:] = outputs or [torch.empty_like(result) for result in results]
            for old, new in zip(outputs, results, strict=True):
                old.copy_(new)

        return replay, outputs


def _by_address(tensor):
    aliases = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return torch.frombuffer(aliases, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())
