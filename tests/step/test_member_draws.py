"""A member of a sweep draws what it would in a run of its own."""

import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn

import fstep
from fstep.compiler.backends.cpu.kernels import draws
from fstep.compiler.backends.cpu.processor import processor
from fstep.core.operations import IMPLEMENTATIONS
from fstep.step.rng import AROUND_STEPS, Key, seed_for, seeded
from tests.support import assert_close, batches, classify, mlp, train

SEEDS = 0, 7, 9


def common(w):
    """Small ones first, which start from the key, and then enough to renew the state."""
    return [
        distributions.Categorical(logits=w).sample(),
        torch.randn(3),
        torch.rand(2, dtype=torch.float64),
        torch.randperm(6),
        torch.randint(-3, 40, (4,)),
        distributions.Normal(w, 2.0).rsample(),
        distributions.Normal(w, 2.0).sample(),
        torch.empty_like(w).exponential_(2.0),
        F.dropout(w.t(), 0.3),
        torch.rand_like(w.t()),
        torch.randn(1),
        torch.randn(10, 70),
        torch.empty_like(w).uniform_(-2, 5),
        torch.randn(19, dtype=torch.float64),
        F.dropout(w.repeat(50, 1)),
        torch.randn(2),
    ]


def rare(w):
    return [
        torch.poisson(w.abs()),
        torch.rand(3),
        torch.bernoulli(w.sigmoid()),
        torch.multinomial(w.exp(), 2),
        distributions.Beta(w.exp(), 1.0).sample(),
        F.gumbel_softmax(w),
        F.alpha_dropout(w.t(), 0.4, True),
        F.dropout1d(w[None], 0.5),
        torch.randn_like(w.t()),
        torch.rand(3, dtype=torch.bfloat16),
        torch.randint(2, 9, (3,), generator=None),
        torch.randn(3),
    ]


def into_a_shared_tensor(w):
    return [torch.rand(2), torch.empty(3).normal_() * w[0, 0], F.rrelu(w, training=True)]


def stacked(step, seeds=SEEDS):
    return fstep.stack(step.init(seed) for seed in seeds)


def plain_step():
    weights = {"w": torch.linspace(-1, 1, 12).view(3, 4)}
    return fstep.make_step(weights, lambda model, _: model["w"].sum(), fstep.sgd(0.0))


def around_a_step(draw):
    step = plain_step()
    return lambda state, batch: (step(state, batch)[0], draw(state.params["w"]))


def by_torch(draw, seed, step=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed_for(seed, step, AROUND_STEPS))
        return draw(plain_step().init().params["w"])


@pytest.mark.parametrize("draw", [common, rare, into_a_shared_tensor])
def test_a_function_around_steps_draws_torchs_numbers(route, draw):
    sweep, states = route(fstep.sweep(around_a_step(draw))), stacked(plain_step())
    before = torch.get_rng_state()
    for step in range(2):
        states, drawn = sweep(states, None)
        for index, seed in enumerate(SEEDS):
            torch.testing.assert_close(fstep.member(drawn, index), by_torch(draw, seed, step))
    assert torch.equal(torch.get_rng_state(), before)


def test_the_replay_seeds_and_draws_without_python(monkeypatch):
    kinds = {"exponential": "float32", "bernoulli": "bool", "choice": "float32"}
    if not (processor().has_builtin_kernels and all(map(draws._is_torchs, kinds, kinds.values()))):
        pytest.skip("this build of torch, or this processor, keeps torch's own draws")
    for name in ("sample", "seed", "draw"):
        monkeypatch.delitem(IMPLEMENTATIONS, name)
    sweep = fstep.compile(fstep.sweep(around_a_step(common)), fullgraph=True)
    _, drawn = sweep(stacked(plain_step(), range(34)), None)  # The kernel seeds 32 at a time.
    for seed in range(34):
        own = fstep.member(drawn, seed)
        torch.testing.assert_close(own, by_torch(common, seed), rtol=1e-6, atol=1e-6)


def test_the_replay_draws_for_any_batch_size_and_refuses_bad_weights():
    def draw(state, weights):
        noise = F.dropout(torch.randn(len(weights), 3).t())
        return state.replace(step=state.step + 1), [noise, torch.multinomial(weights, 1)]

    compiled = fstep.compile(fstep.sweep(draw), dynamic=True, fullgraph=True)
    states = stacked(plain_step())
    for size in (5, 2, 90):
        weights = torch.rand(size, 4)
        torch.testing.assert_close(
            compiled(states, weights)[1], fstep.sweep(draw)(states, weights)[1]
        )
    assert compiled.compilations == 1
    with pytest.raises(RuntimeError, match="nan"):
        compiled(states, weights * torch.nan)


def test_two_sweeps_under_one_seeding_draw_on_and_apart_from_what_all_share():
    sweep, states = fstep.sweep(lambda state, _: torch.rand(2)), stacked(plain_step())
    with seeded(Key(states.rng, states.step, AROUND_STEPS), states):
        first, shared, second = sweep(states, None), torch.rand(2), sweep(states, None)
    expected = torch.stack([by_torch(lambda _: torch.rand(4), seed) for seed in SEEDS])
    assert torch.equal(torch.cat([first, second], 1), expected)
    assert not torch.isin(shared, expected).any()


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.3, batch_first=True)

    def forward(self, x):
        return self.layer(x.view(len(x), 2, 4)).flatten(1)


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (Attending, {}),
        (nn.Dropout, {"microbatches": 2}),
        (nn.Dropout, {"gradients": fstep.clip_per_example(1.0, noise_multiplier=0.5)}),
    ],
    ids=["attention", "microbatches", "per_example"],
)
def test_members_equal_their_solo_runs(route, layer, options):
    transform = fstep.chain(fstep.add_noise(0.1), fstep.sgd(0.1))
    step, data = fstep.make_step(mlp(layer()), classify, transform, **options), batches(2)
    states = train(route(fstep.sweep(step)), data, stacked(step))
    for index, seed in enumerate(SEEDS):
        assert_close(fstep.member(states, index), train(step, data, step.init(seed)))


def test_any_other_vmap_draws_as_torch_does():
    fstep.sweep(plain_step())(stacked(plain_step()), None)
    same = torch.func.vmap(F.dropout, randomness="same")(torch.ones(2, 64))
    assert torch.equal(same[0], same[1])
    with pytest.raises(RuntimeError, match="randomness"):
        torch.func.vmap(lambda x: x + torch.rand(()))(torch.ones(2))
