"""fstep's own kernels, beside torch's, with no Inductor in between."""

import ctypes
import functools

import pytest
import torch
from hypothesis import given, settings, strategies as st

import fstep.compiler.passes  # noqa: F401 (It defines some of the operations.)
from fstep.compiler.backends.cpu import build
from fstep.compiler.backends.cpu.kernels import convolutions, functions, products, substitute
from fstep.compiler.backends.cpu.processor import processor
from fstep.compiler.backends.cpu.recording import Recording
from fstep.compiler.backends.cpu.replay import Linked, Replay
from fstep.compiler.backends.cpu.script import write_script
from fstep.compiler.backends.cpu.steps import Kernel, Launch, Value
from fstep.compiler.size_guards import SizeGuards

pytestmark = pytest.mark.skipif(not processor().has_builtin_kernels, reason="needs AVX2 or AVX-512")

DTYPES = st.sampled_from([torch.float32, torch.float64])
FLASH = "_scaled_dot_product_flash_attention_for_cpu"


builtin_symbol = functools.cache(build.builtin_symbol)


def check(name, args, kwargs=None, *, threads=2, expected=None):
    """One call of the function at this path, as a launch and as it is."""
    kwargs, real = kwargs or {}, eval(name)
    expected = real(*args, **kwargs) if expected is None else expected
    tensors = [x for x in torch.utils._pytree.tree_leaves((args, kwargs)) if torch.is_tensor(x)]
    recording = Recording(tensors)
    values = iter(recording.inputs)
    args, kwargs = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda _: next(values), (args, kwargs)
    )
    if name.endswith("mm"):
        kwargs["out"] = Value(expected.shape, expected.stride(), expected.dtype, is_placed=True)
    result = recording.invoke(name, real, args, kwargs)
    is_many = isinstance(expected, tuple)
    expected = list(expected) if is_many else [expected]
    recording.outputs = [
        result[i] if is_many else kwargs.get("out", result) for i in range(len(expected))
    ]
    for value, tensor in zip(recording.outputs, expected, strict=True):
        value.shape, value.stride, value.has_metadata = tuple(tensor.shape), tensor.stride(), True
    substitute(recording, frozenset(), threads)
    assert all(isinstance(step, Launch) for step in recording.steps)
    script, kernels = write_script(recording)
    runner = builtin_symbol(Kernel("replay"), "float32")
    replay = Replay(
        Linked(
            script,
            runner,
            [builtin_symbol(kernel, "float32") for kernel in kernels],
            SizeGuards.of([]),
        )
    )
    tolerance = 1e-11 if expected[0].dtype == torch.float64 else 2e-4
    torch.testing.assert_close(
        replay(tensors), expected, rtol=tolerance, atol=tolerance, equal_nan=True
    )


def matrix(layout, *shape, dtype):
    if layout == "transposed":
        return torch.randn(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT
    if layout == "sliced":
        return torch.randn(*shape[:-2], shape[-2] + 1, shape[-1] + 3, dtype=dtype)[..., 1:, 3:]
    if layout == "strided":
        return torch.randn(*shape[:-1], 2 * shape[-1], dtype=dtype)[..., ::2]
    if layout == "expanded":
        return torch.randn(shape[-1], dtype=dtype).expand(shape)
    return torch.randn(shape, dtype=dtype)


LAYOUTS = st.sampled_from(["plain", "transposed", "transposed", "sliced", "strided", "expanded"])
SIDES = st.integers(1, 40) | st.sampled_from([48, 64, 128, 257, 300, 530])


@settings(max_examples=300)
@given(
    SIDES, SIDES, SIDES, LAYOUTS, LAYOUTS, DTYPES, st.integers(0, 3), st.integers(1, 6), st.data()
)
def test_products(m, n, k, left, right, dtype, batch, threads, data):
    outer = (batch,) if batch else ()
    args = [matrix(left, *outer, m, k, dtype=dtype), matrix(right, *outer, k, n, dtype=dtype)]
    added = data.draw(st.sampled_from([None, (n,), (1, n), (*outer, m, n)]))
    args = args if added is None else [torch.randn(added, dtype=dtype), *args]
    name = [["mm", "addmm"], ["bmm", "baddbmm"]][bool(batch)][added is not None]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(products, "SMALL", 2**40)
        check(f"torch.{name}", args, threads=threads)


def test_a_nan_stays_in_its_row_and_an_infinity_in_its_column():
    a, b = torch.randn(13, 21), torch.randn(21, 19)
    a[3, 20], b[0, 18] = torch.nan, torch.inf
    check("torch.mm", [a, b])


@settings(max_examples=100)
@given(
    st.integers(1, 70),
    st.integers(1, 70),
    st.sampled_from([1, 5, 8, 16, 36]),
    st.sampled_from([None, "causal", (2, 1), (1, 3), ()]),
    st.sampled_from([None, 0.3]),
    DTYPES,
)
def test_attention(queries, keys, size, masking, scale, dtype):
    q, k, v, out_grad = (
        torch.randn(2, length, 3, size, dtype=dtype).transpose(1, 2)
        for length in (queries, keys, keys, queries)
    )
    options = {"scale": scale}
    if isinstance(masking, tuple):
        mask = torch.randn(*masking, queries, keys, dtype=dtype)
        mask[mask < 0] = mask[..., 0, :] = -torch.inf  # The first query sees nothing.
        options["attn_mask"] = mask
    settings = (0.0, masking == "causal")
    check(f"torch.ops.aten.{FLASH}.default", [q, k, v, *settings], options)
    results = getattr(torch.ops.aten, FLASH)(q, k, v, *settings, **options)
    arguments = [out_grad, q, k, v, *results, *settings]
    check(f"torch.ops.aten.{FLASH}_backward.default", arguments, options)


@given(st.lists(st.integers(1, 100) | st.integers(16_000, 140_000), min_size=1, max_size=4), DTYPES)
def test_norms(sizes, dtype):
    tensors = [torch.randn(size, 2, dtype=dtype).T for size in sizes]
    check("torch.ops.fstep.norms.default", [tensors])


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
@pytest.mark.parametrize("place", [0, 99])
def test_a_norm_is_not_finite_if_a_square_is_not(value, place):
    tensor = torch.ones(100)
    tensor[place] = value
    check("torch.ops.fstep.norms.default", [[tensor]])


@given(st.integers(1, 9) | st.just(9000), st.integers(1, 20), st.sampled_from([-1, 0]), DTYPES)
def test_rows(height, width, padding, dtype):
    rows, indices = torch.randn(3, 7, width, dtype=dtype), torch.randint(height, (3, 7))
    arguments = [rows, indices, height, padding, False]
    check("torch.ops.fstep.embedding_backward.default", arguments)
    table = torch.randn(height, width, dtype=dtype)
    check("torch.ops.fstep.add_rows.default", [table, rows, indices, padding])


@pytest.mark.parametrize("name", ["exp", "tanh", "erf"])
def test_inlined_functions_are_within_three_units_in_the_last_place(name):
    source = f"""extern "C" void kernel(const float* x, float* y, int64_t size) {{
        for (int64_t i = 0; i < size; i += at::vec::Vectorized<float>::size()) {{
            auto tmp0 = at::vec::Vectorized<float>::loadu(x + i);
            tmp0.{name}().store(y + i);
        }}
    }}"""
    launch = Launch(Kernel("", ("const float*", "float*", "int64_t"), source), ())
    kernel = functions.inline_functions(launch).kernel
    assert f"inlined::{name}" in kernel.source
    path, symbol = build.generated_libraries([kernel])[kernel]
    every_4096th = torch.arange(-(2**31), 2**31, 4096).int().view(torch.float32)  # NaN and inf too.
    x = torch.cat([every_4096th, torch.linspace(-110, 95, 2**20), torch.randn(2**20)])
    y = torch.empty_like(x)
    ctypes.CDLL(path)[symbol]((ctypes.c_int64 * 3)(x.data_ptr(), y.data_ptr(), len(x)))
    exact = getattr(torch, name)(x.double())
    size = exact.float().abs()
    unit = (size.nextafter(torch.tensor(torch.inf)) - size).double()
    is_finite = size.isfinite()
    assert ((y - exact).abs() / unit)[is_finite].max() <= 3
    torch.testing.assert_close(y[~is_finite], exact.float()[~is_finite], equal_nan=True)


def pairs(least, most):
    return st.lists(st.integers(least, most), min_size=2, max_size=2)


@pytest.mark.skipif(not processor().is_amd, reason="other processors keep oneDNN's")
@settings(max_examples=150)
@given(pairs(1, 3), pairs(1, 3), pairs(0, 2), pairs(1, 2), pairs(2, 20), DTYPES, st.data())
def test_convolutions(taps, stride, padding, dilation, channels, dtype, data):
    def tensor(*shape):
        return torch.randn(shape, dtype=dtype).contiguous(memory_format=torch.channels_last)

    if data.draw(st.booleans()) and data.draw(st.booleans()):
        taps, stride, padding = [1, 1], [1, 1], [0, 0]
    x, w = tensor(5, channels[0], 7, 9), tensor(*channels[::-1], *taps)
    bias = data.draw(st.sampled_from([None, torch.randn(len(w), dtype=dtype)]))
    options = [stride, padding, dilation, False, [0, 0], 1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolutions, "FEWEST_CHANNELS", 1)
        patch.setattr(convolutions, "_LEAST_FOR_A_THREAD", 1)
        patch.setattr(convolutions, "PATCHES_AT_ONCE", data.draw(st.sampled_from([1, 5000, 2**20])))
        check("torch.convolution", [x, w, bias, *options])
        y = tensor(*torch.convolution(x, w, bias, *options).shape)
        rest = [[len(w)], *options, [True] * 3]
        # In fp32 the reference would be oneDNN's, which is wrong for some of these.
        exact = torch.ops.aten.convolution_backward(y.double(), x.double(), w.double(), *rest)
        expected = tuple(
            torch.empty_like(like).copy_(grad)
            for like, grad in zip([x, w, w[:, 0, 0, 0]], exact, strict=True)
        )
        name = "torch.ops.aten.convolution_backward.default"
        check(name, [y, x, w, *rest], expected=expected)
