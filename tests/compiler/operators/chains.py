"""Short random chains of operators, since some faults need two operators to meet.

A chain is a few lines of Python, which are also its name. Each takes a 4-d `x` to another. `w(...)`
is a new parameter of that shape, `b(...)` a new buffer, and `N, C, H, W` is the shape of `x`.
"""

import itertools

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, given, seed, settings, strategies as st

from tests.compiler.operators.cases import Case

# `{d}` stands for a dimension.
LINKS = {
    "pointwise": [
        *("F.gelu(x)", "F.silu(x)", "x.relu()", "x.tanh()", "x.sigmoid()", "x.abs()", "-x"),
        *("x * w(N, C, H, W)", "x + w(C, 1, 1)", "x * w(W)", "x.square()", "x / (w(H, 1) + 3)"),
        *("x.clamp(-0.5, 0.5)", "torch.maximum(x, w(W))", "x.where(x > 0, w(C, 1, 1))"),
        *("torch.add(w(W), x, alpha=0.3)", "torch.sub(x, w(N, C, H, W), alpha=2)", "x * 0.7"),
        *("x.lerp(w(W), 0.25)", "x.addcmul(x, w(W), value=0.5)", "F.softplus(x)", "x + start(x)"),
        *("x.masked_fill(b(H, W) > 0, 0.5)", "F.leaky_relu(x)", "F.hardtanh(x)", "F.dropout(x)"),
    ],
    "reductions": [
        *("x.amax({d}, True)", "x.amin({d}, True)", "x.max({d}, True)[0]", "x - x.max()"),
        *("x.sum({d}, True)", "x.mean((2, 3), True)", "x - x.mean({d}, True)", "x.cumsum({d})"),
        *("x.var({d}, correction=0, keepdim=True)", "x.logsumexp({d}, True)", "x.softmax({d})"),
        *("x.log_softmax({d})", "x.norm(torch.inf, {d}, True)", "x.norm(2, {d}, True)"),
        *("x.sort(dim={d}, stable=True)[0]", "x.cummax({d})[0]", "x.amax((1, 3), True)"),
        *("x.gather({d}, x.argmin({d}, True))", "x * (x == x.amax({d}, True))", "x + x.median()"),
        *("x * (x >= x.max({d}, True)[0])", "x + x.take(x.argmax()[None])", "x.cumprod({d})"),
    ],
    "views": [
        *("x.transpose({d}, 3)", "x.permute(0, 2, 3, 1)", "x.permute(3, 2, 1, 0)", "x.flip({d})"),
        *("x[:, :, ::2]", "x[..., W // 2 :]", "x.reshape(N, H, C, W)", "x.reshape(1, N, C, -1)"),
        *("x.roll(1, {d})", "x.chunk(2, {d})[-1]", "x[:1].expand(3, C, H, W)", "x.tril()"),
        *("torch.cat([x, x.tanh()], {d})", "x.repeat_interleave(2, {d})", "x[:, [0, -1, 0]]"),
        *("x.flatten(2).unfold(2, W, 2)", "x.diagonal(0, 2, 3)[..., None]"),
    ],
    "pads": [
        *("F.pad(x, (1, 2))", "F.pad(x, (0, 0, 0, 0, 0, 16))", "F.pad(x, (0, 0, 3, 0), value=1)"),
        *("F.pad(x, (1, 1, 1, 1), 'reflect')", "F.pad(x, (2, 0, 0, 1), 'replicate')"),
        *("F.pad(x, (1, 1, 0, 1), 'circular')", "F.pad(x, (-1, 2, 0, 0))"),
    ],
    "products": [
        *("x @ w(W, 5)", "F.linear(x, w(9, W), w(9))", "x @ x.mT / W", "w(N, C, 3, H) @ x"),
        *("F.conv2d(x, w(4, C, 3, 3), w(4), padding=1)",),
        # Channels-last, eager code has a fault of oneDNN's here.
        *("F.conv2d(x.contiguous(), w(3, C, 1, 1), stride=2)",),
        *("F.conv2d(x, w(C, 1, 3, 3), padding=1, groups=C)", "F.conv2d(x, w(16, C, 1, 1))"),
        *("F.conv_transpose2d(x, w(C, 2, 2, 2), stride=2)", "w(W).add(x @ w(W, W), alpha=0.1)"),
        *("F.scaled_dot_product_attention(x, x, w(N, C, H, W), is_causal=True)",),
        *("(x @ x.mT / 4).softmax({d}) @ x", "(x[0, 0] @ w(W, 3)).add(w(3), alpha=2)[None, None]"),
    ],
    "casts": [
        *("x.double().sin().to(x.dtype)", "x + x.detach().int()", "x * (x > 0).to(x.dtype)"),
        *("x + (x.round() - x).detach()", "x.double().sum({d}, True).to(x.dtype)"),
        *("x + 64 * rounding_error(w(W) / 3, torch.bfloat16)",),
        *("x + 512 * rounding_error(w(H, W) / 3, torch.float16)",),
    ],
    "norms": [
        *("F.layer_norm(x, (W,), w(W), w(W), 0.1)", "F.group_norm(x, 1, w(C), w(C), 0.1)"),
        *("F.batch_norm(x, b(C), b(C), w(C), w(C), True, eps=0.1)", "F.instance_norm(x, eps=0.1)"),
        *("F.rms_norm(x, (W,), w(W), 0.1)", "F.normalize(x, dim={d}, eps=0.1)"),
        *("F.batch_norm(x, b(C), b(C).abs(), w(C), w(C), eps=0.1)", "F.group_norm(x, C, eps=0.1)"),
    ],
    "pooling": [
        *("F.max_pool2d(x, 2, ceil_mode=True)", "F.max_pool2d(x, 3, 2, 1)", "F.avg_pool2d(x, 2)"),
        *("F.avg_pool2d(x, 3, 2, 1, True, False)", "F.avg_pool2d(x, 2, ceil_mode=True)"),
        *("F.adaptive_avg_pool2d(x, (2, 3))", "F.adaptive_max_pool2d(x, 2)"),
        *("F.max_pool2d(x, 5, 1, 2)", "F.pixel_unshuffle(x, 2)", "F.unfold(x, 2)[None]"),
        *("F.interpolate(x, scale_factor=1.5)", "F.interpolate(x, (5, 4), mode='bilinear')"),
    ],
    "layouts": ["x.contiguous(memory_format=torch.channels_last)", "x.contiguous()"],
    "writes": [
        *("x + b(W).mul_(0.9).add_(x.detach().mean((0, 1, 2)), alpha=0.1)", "x.clone().relu_()"),
        *("x + b(W, W).mul_(0.9).add_(x[0, 0].T.detach() @ x[0, 0].detach(), alpha=0.1)[0]",),
        *("x * b(N, C, H, W).lerp_(x.detach(), 0.25)", "x + swapped(b(N, C, H, W), x)"),
        *("x + b(N, C, H, W + 1)[..., 1:].copy_(x.detach())", "x + shifted(b(2, H, W), x[0, 0])"),
        *("x + b(3, C, H, W).index_add_(0, torch.arange(N) % 2, x.detach())[:1]",),
        *("overwritten(x, {d})", "x + b(W).addmv_(x[0, 0].T.detach(), b(H), beta=0.5, alpha=2)"),
    ],
}
_MOST_ENTRIES = 60_000


def rounding_error(x, dtype):
    return x - x.detach().to(dtype).to(x.dtype)


def swapped(buffer, x):
    old = buffer.clone()
    buffer.copy_(x.detach())
    return old


def shifted(queue, x):
    queue.copy_(queue.roll(1, 0))
    queue[0] = x.detach()
    return queue.sum(0)


def overwritten(x, dim):
    y = x.clone()
    y.select(dim, 0).copy_(x.select(dim, -1) * 2)
    return y


def case_of(shape, is_channels_last, lines):
    """The chain as a case, or `None` if its shapes do not fit."""
    generator, tensors = torch.Generator().manual_seed(0), []

    def new(shape, is_parameter):
        values = torch.randint(-6, 7, shape, generator=generator) / 4  # With ties and zeros.
        tensors.append(values.requires_grad_(is_parameter))
        return values.clone()

    def run(x, take):
        scope = globals() | {"F": F, "start": lambda y, x=x: x if x.shape == y.shape else y}
        scope |= {"w": lambda *shape: take(shape, True), "b": lambda *shape: take(shape, False)}
        x = x.contiguous(memory_format=torch.channels_last) if is_channels_last else x
        for line in lines:
            x = eval(line, scope | {"x": x} | dict(zip("NCHW", x.shape, strict=True)))
            if not 0 < x.numel() <= _MOST_ENTRIES:
                raise ValueError(f"{line} gives a tensor of {x.shape}")
        return x

    def function(x, *others):
        rest = iter(others)
        return run(x, lambda shape, is_parameter: next(rest))

    try:
        run(new(shape, True), new)
    except (RuntimeError, ValueError):
        return None
    return Case(repr((shape, is_channels_last, lines)), function, tensors)


# Sizes below, at and beyond the lengths of vectors, with and without a tail.
_SIZES = st.sampled_from([3, 18, 1, 2, 5, 8, 9, 16, 17, 34])
_LINES = st.builds(
    lambda line, dim: line.format(d=dim),
    st.one_of([st.sampled_from(lines) for lines in LINKS.values()]),
    st.integers(0, 3),
)
_CHAINS = st.tuples(
    st.tuples(st.integers(1, 3), _SIZES, _SIZES, _SIZES),
    st.booleans(),
    st.lists(_LINES, min_size=2, max_size=5, unique=True).map(tuple),
)


def chains(count, number=0):
    """The cases that hypothesis draws from a seed. They run later, many to a graph."""
    cases, seen = [], set()

    @seed(number)
    @settings(
        max_examples=6 * count + 1,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(_CHAINS)
    def collect(chain):
        # Most examples are small changes of earlier ones, and each costs a compilation.
        pairs = set(itertools.pairwise(chain[2]))
        if len(cases) < count and pairs.isdisjoint(seen) and (case := case_of(*chain)):
            cases.append(case)
            seen.update(pairs)

    collect()
    return cases
