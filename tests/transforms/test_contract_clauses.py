"""Each clause of the contract catches a transform that breaks it."""

import pytest
import torch

import fstep
from fstep.testing import CLAUSES, check_transform

pytestmark = pytest.mark.usefixtures("without_inductor")


def rewriting(change):
    def update(flow, opt_state):
        return flow.replace(grads={k: change(g) for k, g in flow.grads.items()}), opt_state

    return fstep.Transform("mine", lambda params, buffers: None, update, "gradients")


def momentum(start=lambda p: torch.zeros_like(p, dtype=torch.float64), add=torch.add):
    def update(flow, sums):
        sums = sums | {k: add(sums[k], g) for k, g in flow.grads.items()}
        params = {k: flow.params[k] - 0.01 * sums[k] for k in flow.grads}
        return flow.replace(params=flow.params | params), sums

    def init(params, buffers):
        return {k: start(p) for k, p in params.items()}

    return fstep.Transform("mine", init, update, "optimizer")


def counting_in_python():
    calls = []

    def update(flow, opt_state):
        calls.append(None)
        return flow.replace(grads={k: g / len(calls) for k, g in flow.grads.items()}), opt_state

    return fstep.Transform("mine", lambda params, buffers: calls.clear(), update, "gradients")


def stateless(change):
    return fstep.Transform(
        "mine", lambda p, b: None, lambda flow, opt_state: (change(flow), opt_state)
    )


def decaying(flow):
    return flow.replace(params={k: 0.99 * p for k, p in flow.params.items()})


def indexing(flow):
    return flow.replace(grads={k: flow.grads[k] for k in flow.params})


def interpolating(flow):
    share = 1 / (flow.state.applied.double() + 2)
    return flow.replace(grads={k: g.lerp(flow.params[k], share) for k, g in flow.grads.items()})


def counting_on_the_cpu():
    return fstep.Transform("mine", lambda p, b: torch.zeros(()), lambda flow, n: (flow, n + 1))


def unwrapping(g):
    return g / torch.func.debug_unwrap(g).norm()


def shrinking_in_place(flow):
    flow.params["0.weight"].mul_(0.9)
    return flow


BROKEN = [
    ("pure", lambda: momentum(add=torch.Tensor.add_), r"wrote into the state.*\['mine'\]"),
    ("pure", lambda: rewriting(lambda g: g.mul_(0.5)), r"wrote into the flow.*grads"),
    ("pure", lambda: stateless(shrinking_in_place), r"wrote into the flow.*params"),
    ("pure", lambda: rewriting(lambda g: g * torch.rand((), generator=OWN)), "another result"),
    ("rollback", lambda: momentum(add=torch.Tensor.add_), "changed the state"),
    ("rollback", counting_in_python, "changed the next one"),
    ("rollback", lambda: stateless(lambda f: f.replace(accept=f.count > 0)), "undid a refusal"),
    ("unreached", lambda: stateless(decaying), r"without a gradient.*0\.weight"),
    ("unreached", lambda: stateless(indexing), "KeyError"),
    ("meta", lambda: rewriting(lambda g: g / g.norm().item()), "meta tensors"),
    ("meta", counting_on_the_cpu, "not on the parameters' device"),
    ("vmap", lambda: rewriting(lambda g: g if g.sum() > 0 else -g), "control flow"),
    ("vmap", lambda: rewriting(unwrapping), "differ from their own runs"),
    ("vmap", lambda: stateless(interpolating), "expected dtype float"),
    ("half", lambda: momentum(start=torch.zeros_like), "kept in torch.bfloat16"),
    ("half", lambda: rewriting(lambda g: g * 1e6 * 1e-6), "float16.*not finite"),
    ("checkpoint", counting_in_python, "ended elsewhere"),
    ("compiled", counting_in_python, "Compiled and eager differ"),
    ("compiled", lambda: rewriting(lambda g: g if g.sum() > 0 else -g), "CompileError"),
]
OWN = torch.Generator()


@pytest.mark.parametrize(("clause", "make", "message"), BROKEN)
def test_a_clause_catches_what_breaks_it(clause, make, message):
    with pytest.raises(AssertionError, match=f"mine breaks the clause '{clause}'.*{message}"):
        check_transform(make(), only=clause)


def test_every_clause_has_such_a_test():
    assert {clause for clause, *_ in BROKEN} == set(CLAUSES)


def test_a_sound_transform_passes_and_leaves_the_generator_alone():
    before = torch.get_rng_state()
    check_transform(momentum())
    assert torch.equal(torch.get_rng_state(), before)


def test_a_clause_can_be_skipped():
    check_transform(stateless(decaying), only=["pure", "unreached"], skip="unreached")


def test_a_model_of_ones_own():
    check_transform(
        fstep.partition(rest=(["w", "b"], fstep.sgd(0.1))),
        model={"w": torch.randn(3), "b": torch.zeros(())},
        loss_fn=lambda model, x: (x @ model["w"] + model["b"]).square().mean(),
        batches=torch.randn(3, 5, 3),
        skip="checkpoint",
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": "purity"}, "no clause with 'purity'.*pure, rollback"),
        ({"only": "pure", "skip": "pure"}, "leave no clause"),
        ({"batches": []}, "two or more batches"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        check_transform(fstep.sgd(), **options)
