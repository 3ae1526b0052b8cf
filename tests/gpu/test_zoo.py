"""Unmodified modules end on plain PyTorch's weights and buffers, on a GPU too."""

import pytest
import torch

import fstep
from fstep.step.model.batches import fresh_copy
from tests import zoo
from tests.gpu import mock
from tests.gpu.common import on_gpu, routed, steady
from tests.support import assert_matches, torch_train, train
from tests.test_models import SGD

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:RNN module weights:UserWarning")]

# These draw through one of torch's own kernels, as all do in float64 but dropout.
WITH_A_GENERATOR = [
    *(zoo.convolutions, zoo.custom_op, zoo.distributions, zoo.rrelu, zoo.other_random_draws),
]
# The mock has no time for Inductor on all, and runs the model's part of the others as traced.
THROUGH_INDUCTOR = [zoo.gpt2, zoo.convolutions, zoo.lstm, zoo.checkpointing_with_dropout]
# In these the host reads a size or a count from the device.
NEEDING_VALUES = [
    zoo.boolean_mask,
    zoo.sparse_embedding,
    zoo.embedding_bag,
    zoo.cumulative_batch_norm,
]


@pytest.fixture(autouse=True)
def _plain_kernels(request, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", False)
    case = request.node.callspec.params["case"]
    if mock.IS_LOADED and case in NEEDING_VALUES:
        pytest.skip("needs a real GPU")
    if case is zoo.stacked_rnns_with_dropout:  # cuDNN has a generator of its own.
        monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    if mock.IS_LOADED and case not in THROUGH_INDUCTOR:
        request.getfixturevalue("without_inductor")


def check(case, run):
    model, loss_fn, make_batch = case()
    model, data = (
        model.cuda(),
        [fresh_copy(on_gpu(make_batch()), keep_requires_grad=True) for _ in range(3)],
    )
    reference = torch_train(model, loss_fn, data, lambda m: torch.optim.SGD(m.parameters(), **SGD))
    state = run(fstep.make_step(model, loss_fn, fstep.sgd(**SGD)), data)
    assert_matches(model, state, reference, 1e-5 if hasattr(model, "config") else 1e-8)


@pytest.mark.parametrize("case", zoo.ONE_GRAPH + zoo.ALSO_ONE_GRAPH + zoo.FALLING_BACK)
def test_eager(case):
    check(case, train)


@pytest.mark.parametrize(
    "case", [case for case in zoo.ONE_GRAPH + zoo.ALSO_ONE_GRAPH if case is not zoo.boolean_mask]
)
def test_as_a_cuda_graph(case):
    generators = int(case in WITH_A_GENERATOR)
    check(case, lambda step, data: steady(step, "graph", data, generators=generators))


@pytest.mark.parametrize("case", [zoo.boolean_mask])
def test_compiled_without_a_graph(case):
    with pytest.warns(fstep.FallbackWarning, match="not known in advance"):
        check(case, lambda step, data: train(routed(step, "graph"), data))


@pytest.mark.parametrize("case", zoo.FALLING_BACK)
def test_through_the_fallback(case):
    with pytest.warns(fstep.FallbackWarning, match=r"(zoo|support)\.py:\d+"):
        check(case, lambda step, data: train(fstep.compile(step, donate=True), data))
