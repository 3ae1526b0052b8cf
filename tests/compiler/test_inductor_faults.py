"""Lines that stock Inductor compiles wrongly: a case for each row of the table of faults."""

import os

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

import fstep
from fstep.compiler.passes.inductor_faults import FAULTS
from tests.compiler.operators.cases import (
    Case,
    compile_unchecked,
    differences,
    differences_under_dynamo,
)


def interpolation(w, x):
    near_one = [F.interpolate(w, scale_factor=(1.15, 2), mode=m) for m in ("nearest", "bilinear")]
    line = F.interpolate(w[0], scale_factor=1.1, mode="linear")
    return near_one, line, F.interpolate(w, scale_factor=2.15)


def at_the_margin(w, x):
    return F.multi_margin_loss(w - w.detach() + torch.arange(4), torch.tensor([1, 2]))


def padded_labels(w, x):
    return F.multilabel_margin_loss(w, torch.tensor([[2, 1, -1, 3], [0, 3, 1, 2]]))


def transposed_draws(w, x):
    return torch.normal(x.T, std=x.T + 1), torch.poisson(x.T)


def larger_mask(w, x):
    return w[0].masked_select(x > 0.5)


def unique_columns(w, x):
    return x.unique_consecutive(dim=1), torch.unique(x, dim=-1, return_counts=True)


def sums_by_index(w, x):
    indices = x.long().clamp(max=2)
    return F.embedding(indices, w), w[indices[0]]


def narrow_convolution(w, x):
    return F.conv2d(x.expand(4, 4, 32, 32), w[:8, :4, None, None], stride=2)


def view_of_a_decomposition(w, x):
    return torch.fmax(w.view(4, 3), x.T).reshape(-1)


def ignored_input(w, x):
    bad = x * torch.inf
    return torch.addmm(bad[:, :1], w, x.T, beta=0, alpha=2), w[:, :1].addmm(bad, x.T, alpha=0)


def large_windows(w, x):
    return F.max_pool2d(w.mT[None], 6, 2)


def attention_over_queries(w, x):
    queries, keys, values = (y.detach().view(2, 2, 4, 4) for y in (x, x.cos(), w))
    return (queries @ keys.mT).div(3).softmax(2) @ values


def zero_factor(w, x):
    y = torch.where(x > 2, w, torch.inf)
    return y * 0, 0 * (y - y), torch.addcmul(x, y, x, value=0)


def extremes(w, x):
    y, z = F.gelu(w * x), F.gelu(w * x + 0.125).detach()
    labels, scores = (x[:, :1] * 0.7).long(), F.gelu(x * x)
    return y.amax(-1), z >= z.max(-1, keepdim=True).values, scores > scores.gather(1, labels)


def rounded_extremes(w, x):
    return F.gelu(w * x - 1).bfloat16().amax(-1).float()


def sums_with_alpha(w, x):
    product = x.T @ x
    moved = torch.zeros_like(product).mul_(0.9).add_(product, alpha=0.1)
    return moved, torch.add(w @ x.T @ x, w, alpha=3), torch.sub(w, x.T @ (x @ w), alpha=0.5)


def overlaps(w, x):
    x[1:] = x[:-1].clone()
    return x * w[0]


def overwritten_input(w, x):
    y = x.slice_scatter(w.detach()[:1], end=1)
    x.zero_()
    return y


def ranges(w, x):
    positions = torch.arange(200)
    return (positions * 2**30).float(), positions.to(torch.int8).float()


def summed_constants(w, x):
    return torch.ones(x.shape, dtype=torch.bool).cumsum(0, dtype=torch.float32)


def flat_index(w, x):
    return x.permute(2, 0, 1).sin().argmax()


def small_arguments(w, x):
    return (x * 1e-7).expm1() * 1e7, (x * 1e-7).atanh() * 1e7


def fractional_pooling(w, x):
    return F.fractional_max_pool2d(w.view(5, 5, 3, 2).permute(3, 2, 1, 0), 2, output_size=3)


def pooling(w, x):
    deep = F.avg_pool3d(w[None], 2, ceil_mode=True)
    return F.avg_pool2d(w, 2, ceil_mode=True), deep, F.avg_pool2d(w, (2,))


def rounding_to_bf16(w, x):
    return 100 * (w - w.detach().bfloat16().float()), 100 * (w * x - (w * x).detach().bfloat16())


def rounding_to_fp16(w, x):
    return 800 * (w - w.detach().half().float())


def transposed_tails(w, x):
    y = F.gelu(w)
    rows, columns = F.pad(y, (0, 0, 0, 0, 0, 16)), F.pad(y.permute(3, 2, 1, 0), (0, 0, 0, 16))
    return (rows @ columns).square().mean() * 1000


def case(function, *shape):
    generator = torch.Generator().manual_seed(0)
    w, x = torch.rand((2, *shape), generator=generator)
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    w = (w + 0.5).contiguous(memory_format=layout).requires_grad_()
    return Case(f"{function.__name__}{shape}", function, [w, x * 4])


CASES = {
    "interpolation": [case(interpolation, 1, 2, 6, 6)],
    "hinge": [case(at_the_margin, 2, 4)],
    "padded_labels": [case(padded_labels, 2, 4)],
    "samplers": [case(transposed_draws, 3, 4)],
    "embeddings": [case(sums_by_index, 3, 3)],
    "narrow_convolutions": [case(narrow_convolution, 32, 32)],
    "views": [case(view_of_a_decomposition, 3, 4)],
    "ignored_input": [case(ignored_input, 1, 3)],
    "large_windows": [case(large_windows, 2, 8, 8)],
    "attention": [case(attention_over_queries, 64)],
    "zero_factor": [case(zero_factor, 9)],
    "compared_values": [case(extremes, 67, 3)],
    "joined_casts": [case(rounding_to_fp16, 5)],
    "scatters": [case(sums_by_index, 4, 5)],
    "alpha": [case(sums_with_alpha, 3, 3)],
    "overlaps": [case(overlaps, 5, 4), case(overwritten_input, 3, 4)],
    "ranges": [case(ranges, 1)],
    "summed_constants": [case(summed_constants, 5)],
    "flat_indices": [case(flat_index, 4, 6, 5)],
    "fractional_pooling": [case(fractional_pooling, 150)],
    "average_pooling": [case(pooling, 3, 3, 3)],
    "samplers_arguments": [case(transposed_draws, 2, 3)],
    "rounding": [case(rounding_to_bf16, 5), case(rounded_extremes, 67, 3)],
    "small_arguments": [case(small_arguments, 16)],
    "tiled_reductions": [case(transposed_tails, 1, 2, 18, 18)],
}
# Neither the replay nor one of Dynamo's graphs takes these.
OF_UNKNOWN_SIZE = {"masked_select": case(larger_mask, 3, 3), "unique": case(unique_columns, 3, 4)}
# A rounding changes how its whole graph is compiled, which might hide another fault.
APART = ["rounding", "joined_casts"]
GRAPHS = [[row for row in CASES if row not in APART], *([row] for row in APART)]
# That rung starts the C++ compiler for each kernel. So by default it gets a row of each stage.
EACH_STAGE = ["padded_labels", "ignored_input", "compared_values", "overlaps", "joined_casts"]
UNDER_DYNAMO = CASES if os.environ.get("FSTEP_ALL_FAULTS") else EACH_STAGE


def test_every_fault_has_a_case():
    assert {*CASES, *OF_UNKNOWN_SIZE, "bad_indices"} == {*FAULTS}  # See test_ladder.py.


def wrong(cases, messages):
    return {case.name: message for case, message in zip(cases, messages, strict=True) if message}


@pytest.mark.parametrize("rows", GRAPHS, ids=["most", *APART])
def test_a_graph_gives_what_autograd_does(rows):
    cases = [case for row in rows for case in CASES[row]]
    messages, backend = differences(cases)
    assert wrong(cases, messages) == {}
    assert backend == "CPU replay"


def test_results_of_unknown_size_are_autograds():
    assert differences(list(OF_UNKNOWN_SIZE.values()))[0] == [None, None]


def test_the_dynamo_rung_gives_what_autograd_does():
    cases = [case for row in UNDER_DYNAMO for case in CASES[row]]
    assert wrong(cases, differences_under_dynamo(cases)) == {}


def gradients(weights, loss_fn, batch, **options):
    """The gradients by name, and the state after a step."""
    step = fstep.make_step(weights, loss_fn, fstep.sgd(1.0))
    start = step.init()
    state, _ = compile_unchecked(step, **options)(start, batch)
    return {name: start.params[name] - new for name, new in state.params.items()}, state


def test_a_moving_average_a_maximum_and_a_pooling_have_their_known_values():
    model = torch.nn.ParameterDict({"max": torch.ones(2, 3), "pool": torch.ones(1, 1, 3, 3)})
    model.register_buffer("a", torch.zeros(2, 2))

    def loss(model, batch):
        ones, x = batch
        model.a.mul_(0.9).add_(ones.T @ ones, alpha=0.1)
        pooled = F.avg_pool2d(model["pool"], 2, ceil_mode=True)
        return F.gelu(model["max"] * x).amax(-1).sum() + pooled.sum()

    batch = torch.ones(3, 2), torch.tensor([[0.9, 4, 1.4], [2.9, 3, 1.2]])
    grads, state = gradients(model, loss, batch)
    torch.testing.assert_close(state.buffers["a"], torch.full((2, 2), 0.3))
    assert grads["max"].flatten().tolist() == pytest.approx([0, 4.002, 0, 0, 3.036, 0], abs=1e-3)
    assert grads["pool"][0, 0].tolist() == [[0.25, 0.25, 0.5], [0.25, 0.25, 0.5], [0.5, 0.5, 1]]


def test_a_rounding_error_has_its_known_gradient():
    def loss(model, _):
        return (((model["w"] - model["w"].detach().bfloat16().float()) * 100) ** 2).sum()

    grads, _ = gradients({"w": torch.tensor([1.003])}, loss, torch.ones(1))
    assert grads["w"].item() == pytest.approx(60, abs=0.01)


def test_stock_inductor_has_the_remedies_and_still_uses_its_cache():
    cases = [case(transposed_tails, 1, 18, 34, 34)]
    cases += CASES["ignored_input"]
    assert differences(cases, without="replay") == ([None, None], "Inductor")
    counters.clear()
    assert differences(cases, without="replay") == ([None, None], "Inductor")
    assert counters["inductor"]["fxgraph_cache_hit"] == 1
