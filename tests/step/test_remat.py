import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import fstep
from tests.support import (
    assert_close,
    assert_matches,
    batch_of,
    batches,
    classify,
    mlp,
    torch_train,
    train,
)


class Block(nn.Module):
    """All that goes wrong when a forward pass is simply run twice."""

    def __init__(self):
        super().__init__()
        self.inner = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        self.norm = nn.BatchNorm1d(8)
        self.register_buffer("level", torch.ones(8))

    def forward(self, *, hidden, earlier):
        hidden = F.dropout(self.norm(self.inner(hidden + sum(earlier))), 0.3) * self.level
        self.level = self.level * 0.9 + hidden.detach().mean(0)
        earlier.append(hidden.sin())
        return hidden.tanh()


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 3)
        self.layers = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        x, earlier = self.first(x), []
        for layer in [*self.layers, self.layers[0]]:
            x = layer(hidden=x, earlier=earlier)
        return self.last(x)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def test_it_trains_as_torch_does_without(route):
    model, data = Blocks().double(), batches(3)
    step = route(fstep.make_step(model, classify, fstep.sgd(0.1), remat="layers.*"))
    assert_matches(model, train(step, data), torch_train(model, classify, data, sgd))
    assert getattr(step, "compilations", 1) == 1
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(
    ("remat", "runs"), [((), 1), ("layers.*", 2), ("layers", 2), ("layers.0", 1), ("*", 2)]
)
def test_only_the_outermost_selected_modules_run_again(remat, runs):
    model, outputs = Blocks().double(), []
    model.layers[1].norm.register_forward_hook(lambda *_: outputs.append(None))
    train(fstep.make_step(model, classify, fstep.sgd(), remat=remat), batches(1))
    assert len(outputs) == runs


@pytest.mark.parametrize("remat", [(), "layers.*"])
def test_activations_are_freed_before_the_backward_pass(remat):
    model, seen, freed = Blocks().double(), [], []
    note = lambda module, args, y: seen.append(StorageWeakRef(y.untyped_storage()))  # noqa: E731
    model.layers[1].inner.register_forward_hook(note)
    model.last.register_forward_hook(lambda *_: freed.append(seen[0].expired()))
    train(fstep.make_step(model, classify, fstep.sgd(), remat=remat), batches(1))
    assert freed == [bool(remat)]


@pytest.mark.parametrize("name", ["Llama", "GPT2"])
def test_a_key_value_cache_is_written_once(route, name):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 30}
    config = getattr(transformers, f"{name}Config")(**sizes, intermediate_size=16, use_cache=True)
    model = transformers.AutoModelForCausalLM.from_config(config).double()

    def loss_fn(model, tokens):
        return model(tokens).logits.square().mean()

    data = [torch.randint(30, (2, 5)) for _ in range(2)]
    step = route(fstep.make_step(model, loss_fn, fstep.sgd(0.1), remat=config_layers(name)))
    assert_matches(model, train(step, data), torch_train(model, loss_fn, data, sgd), 1e-6)


def config_layers(name):
    return {"Llama": "model.layers.*", "GPT2": "transformer.h.*"}[name]


def test_sweeps_and_per_example_clipping_give_what_they_give_without():
    model = mlp(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh()))
    batch, step = batch_of(), fstep.make_step(model, classify, fstep.sgd())
    states = fstep.stack([step.init(0), step.init(1)])
    recomputed = fstep.sweep(step.replace(remat="1"))(states, batch)
    assert_close(recomputed, fstep.sweep(step)(states, batch))
    # Before 2.13, checkpointed examples take turns in a loop, which draws other masks than vmap.
    dropout = nn.Dropout(0.5 if torch.__version__ >= "2.13" else 0.0)
    model = mlp(nn.Sequential(nn.Linear(8, 8), dropout, nn.Tanh()))
    step = fstep.make_step(model, classify, fstep.sgd(), gradients=fstep.clip_per_example(0.1))
    assert_close(step.replace(remat="1")(step.init(), batch), step(step.init(), batch))


def test_a_model_may_checkpoint_the_same_layers_itself():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)

    model, data = mlp(Checkpointed(nn.Linear(8, 8), nn.Dropout(), nn.Tanh())), batches(2)
    for remat in ("*", "1.*"):
        step = fstep.make_step(model, classify, fstep.sgd(0.1), remat=remat)
        assert_matches(model, train(step, data), torch_train(model, classify, data, sgd))


def test_other_weights_modes_and_generators_are_those_of_the_forward_pass():
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.generator = torch.Generator()

        def forward(self, x):
            return x * random.random() * torch.rand(x.shape, generator=self.generator)

    def loss_fn(model, batch):
        random.seed(0), model[2].generator.manual_seed(0)
        doubled = {name: 2 * p for name, p in model.named_parameters()}
        other = torch.func.functional_call(model.eval(), doubled, batch["x"])
        return classify(model.train(), batch) + other.square().mean()

    model, data = mlp(nn.Dropout(), Noisy()), batches(2)
    step = fstep.make_step(model, loss_fn, fstep.sgd(0.1), remat=[""])
    assert_matches(model, train(step, data), torch_train(model, loss_fn, data, sgd))


def test_a_generator_among_the_arguments_is_rewound():
    class Noisy(nn.Linear):
        def forward(self, x, own, numpys):
            return (super().forward(x) * torch.rand(3, generator=own) * numpys.random()).sin()

    def loss_fn(model, batch):
        generators = torch.Generator().manual_seed(1), np.random.default_rng(1)
        return sum(model(batch["x"], *generators).sum() for _ in range(2))

    model, data = Noisy(4, 3).double(), batches(2)
    step = fstep.make_step(model, loss_fn, fstep.sgd(0.1), remat="*")
    assert_matches(model, train(step, data), torch_train(model, loss_fn, data, sgd))


def test_a_hook_that_the_loss_has_removed_runs_again():
    def loss_fn(model, batch):
        with model[1][0].register_forward_hook(lambda module, args, y: y + 1):
            return classify(model, batch)

    model, data = mlp(nn.Sequential(nn.Linear(8, 8), nn.Tanh())), batches(2)
    step = fstep.make_step(model, loss_fn, fstep.sgd(0.1), remat="1")
    assert_matches(model, train(step, data), torch_train(model, loss_fn, data, sgd))


def test_taps_sam_and_microbatches_give_what_they_give_without():
    taps = [fstep.tap("layers.*.norm"), fstep.tap("layers.0", of="grads")]
    options = {"taps": taps, "microbatches": 2, "gradients": fstep.sam()}
    step, batch = fstep.make_step(Blocks().double(), classify, fstep.sgd(), **options), batch_of(8)
    assert_close(step.replace(remat="layers.*")(step.init(), batch), step(step.init(), batch))


@pytest.mark.parametrize("is_trained", [True, False])
def test_a_write_through_data_is_refused(route, is_trained):
    class Decaying(nn.Linear):
        def forward(self, x):
            self.weight.data.mul_(0.9)
            return super().forward(x)

    model = mlp(Decaying(8, 8).requires_grad_(is_trained))
    with pytest.raises(ValueError, match="1 writes in place into its parameters"):
        train(route(fstep.make_step(model, classify, fstep.sgd(), remat="1")), batches(1))


def test_what_cannot_be_recomputed_is_refused():
    def step(model=None, **options):
        return fstep.make_step(model or mlp(), classify, fstep.sgd(), **{"remat": "0"} | options)

    with pytest.raises(ValueError, match="remat: 'layers' matches nothing"):
        step(remat="layers")
    with pytest.raises(TypeError, match=r"submodules of an nn\.Module"):
        step({"w": torch.ones(1)})
    with pytest.raises(ValueError, match="1 writes in place into its input"):
        train(step(mlp(nn.ReLU(inplace=True)), remat="1"), batches(1))
    inner, batch = step(), batch_of()
    state = inner.init()
    with pytest.raises(ValueError, match=r"that torch\.func transforms"):
        torch.func.grad(lambda b: inner(state, batch | {"x": b})[1]["loss"])(batch["x"])
    model = mlp()
    model[0].unused = nn.Tanh()
    with pytest.warns(UserWarning, match="saved no memory"):
        train(step(model, remat="0.unused"), batches(1))
