"""A module behaves as in a torch loop, or the user is told."""

import copy
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import fstep
from fstep.step.model import shared
from tests import zoo
from tests.support import (
    assert_close,
    assert_matches,
    assert_refused,
    assert_same,
    batch_of,
    batches,
    classify,
    mlp,
    poisoned,
    snapshot,
    torch_train,
    train,
)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def test_hooks_that_a_library_installs_at_first_use_do_not_pile_up(route):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = transformers.LlamaModel(
        transformers.LlamaConfig(vocab_size=11, num_hidden_layers=3, **sizes)
    )

    def loss(model, ids):
        states = model(ids, output_hidden_states=True).hidden_states
        assert len(states) == 4
        return sum(state.square().mean() for state in states)

    data = [torch.randint(11, (2, length)) for length in (3, 3, 4)]
    expected = torch_train(model, loss, data, sgd)
    state = train(route(fstep.make_step(model, loss, fstep.sgd(0.1))), data)
    assert_matches(model, state, expected, 1e-5)
    loss(model, data[0])


def test_hooks_whose_flag_is_not_the_models_stay(route):
    model, hooked = mlp(), []

    def loss(model, batch):
        if not hooked:
            hooked.append(model[0].register_forward_hook(lambda m, x, out: 2 * out))
        return classify(model, batch)

    data = batches()
    expected = torch_train(model, loss, data, sgd)
    hooked.clear()
    assert_matches(
        model, train(route(fstep.make_step(model, loss, fstep.sgd(0.1))), data), expected
    )


def by_a_list_of_handles(m, x):
    m.has_run = True
    if not m.handles:
        m.handles.append(m.a.register_forward_hook(lambda _, x, out: 2 * out))
    return m.b(m.a(x))


def by_a_tensor(m, x):
    if m.mask is None:
        m.mask = torch.ones(8)
        m.a.register_forward_hook(lambda _, x, out: 2 * out)
    return m.b(m.a(x) * m.mask)


def on_a_parameter(m, x):
    if not hasattr(m, "is_hooked"):
        m.is_hooked = True
        m.a.weight.register_post_accumulate_grad_hook(halve)
    return m.b(m.a(x))


@pytest.mark.filterwarnings("ignore::fstep.FallbackWarning")
@pytest.mark.parametrize("forward", [by_a_list_of_handles, by_a_tensor, on_a_parameter])
@pytest.mark.parametrize("wrap", [lambda step: step, fstep.compile], ids=["eager", "compiled"])
def test_a_hook_that_is_added_at_first_use_acts_once(wrap, forward, without_inductor):
    model, loss, _ = zoo.two_layers(forward, handles=[], mask=None)
    expected = torch_train(model, loss, data := batches(), sgd)
    assert_matches(model, train(wrap(fstep.make_step(model, loss, fstep.sgd(0.1))), data), expected)


def test_a_parameters_own_attribute_is_there(route):
    model, loss, _ = zoo.two_layers(lambda m, x: m.b(m.a(x)) * getattr(m.a.weight, "gain", 1))
    plain = train(fstep.make_step(model, loss, fstep.sgd()), data := batches(1))
    model.a.weight.gain = 0
    state = train(route(fstep.make_step(model, loss, fstep.sgd())), data)
    assert_same(state.params["a.weight"], model.a.weight.detach())
    assert not torch.equal(plain.params["a.weight"], model.a.weight)


def halve(param):
    param.grad.mul_(0.5)


def drop(param):
    param.grad = None


HOOKS = {
    "tensor": lambda m: m[0].weight.register_hook(lambda g: g.clamp(-0.01, 0.01)),
    "post-accumulate": lambda m: m[0].weight.register_post_accumulate_grad_hook(halve),
    "dropping": lambda m: m[0].bias.register_post_accumulate_grad_hook(drop),
    "forward": lambda m: m[1].register_forward_hook(lambda _, x, out: out * 3),
    "forward pre": lambda m: m[2].register_forward_pre_hook(lambda _, x: (x[0] + 1,)),
    "backward": lambda m: m[2].register_full_backward_hook(lambda _, g, __: (-g[0],)),
    "backward pre": lambda m: m[2].register_full_backward_pre_hook(lambda _, g: (2 * g[0],)),
    "global": lambda m: nn.modules.module.register_module_forward_hook(lambda _, x, out: out / 2),
}


@pytest.mark.parametrize("register", HOOKS.values(), ids=HOOKS)
@pytest.mark.parametrize("first", [-1, 1], ids=["from the start", "later"])
def test_a_hook_acts_from_when_it_is_added_until_it_is_removed(route, register, first):
    data = batches(5)

    def run(model, make_update):
        handle = register(model) if first < 0 else None
        update = make_update()
        try:
            for number, batch in enumerate(data):
                handle = register(model) if number == first else handle
                handle.remove() if number == 3 else None
                update(batch)
        finally:
            handle.remove()

    def in_torch(batch):
        optimizer.zero_grad()
        classify(expected, batch).backward()
        optimizer.step()

    def in_fstep():
        step = route(fstep.make_step(model, classify, fstep.sgd(0.1)))
        states.append(step.init())
        return lambda batch: states.append(step(states[-1], batch)[0])

    expected, states = copy.deepcopy(model := mlp()), []
    optimizer = sgd(expected)
    run(expected, lambda: in_torch)
    run(model, in_fstep)
    assert_matches(model, states[-1], expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m[0].bias.requires_grad_(False), r"requires_grad of 0\.bias has changed"),
        (lambda m: m.append(nn.Linear(3, 3).double()), r"got 4\.weight, 4\.bias after"),
        (lambda m: m.__setitem__(3, nn.Linear(8, 3).double()), r"got 3\.weight, 3\.bias after"),
    ],
)
def test_a_change_that_a_step_cannot_follow_is_named_once(route, change, message):
    model = mlp(nn.Dropout())
    step = route(fstep.make_step(model, classify, fstep.sgd()))
    state = train(step, batches(1))
    change(model)
    with pytest.warns(UserWarning, match=message) as caught:
        train(step, batches(2), state)
    assert len(caught) == 1


def test_a_new_mode_is_named_unless_it_is_for_sampling_or_for_another_step(route, caplog):
    model, data = mlp(nn.Dropout()), batches(1)
    step = route(fstep.make_step(model, classify, fstep.sgd()))
    expected = train(step, data)
    model.eval()
    assert_same(train(step, data), expected)
    model[0].train()
    fstep.make_step(model, classify, fstep.sgd(), allow_eval_mode=True)
    assert_same(train(step, data), expected)
    assert "The mode of" not in caplog.text
    model.train()[1].eval()
    assert_same(train(step, data * 2), train(step, data * 2))
    assert caplog.text.count("The mode of 1 has changed") == 1
    assert getattr(step, "compilations", 1) == 1


def test_a_module_that_is_added_later_gets_the_steps_mode(route):
    model, batch = mlp(), batch_of()
    state = fstep.make_step(model, classify, fstep.sgd()).init()
    evaluate = route(fstep.make_eval_step(model, classify))
    expected = evaluate(state, batch)
    model.append(nn.Dropout())
    assert_close(evaluate(state, batch), expected)


@pytest.mark.parametrize(
    "share",
    [
        lambda m: setattr(m.b, "weight", nn.Parameter(m.a.weight.t())),
        lambda m: setattr(m.b.weight, "data", m.a.weight.data),
        lambda m: m.b.register_buffer("weights", m.a.weight.data[:, 1]),
        lambda m: setattr(m.b, "weights", m.a.weight.detach()),
    ],
)
def test_weights_that_share_memory_are_named(share):
    model = zoo.Net(None, a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    share(model)
    with pytest.warns(UserWarning, match=r"a\.weight and b\.weights? share memory"):
        fstep.make_step(model, classify, fstep.sgd())


def test_weights_that_share_a_storage_and_no_entry_are_not():
    whole = torch.zeros(4, 6)
    parts = nn.ParameterList([whole[:3, :2], whole[:3, 2:], whole[3]])
    with warnings.catch_warnings(action="error"):
        fstep.make_step(parts, classify, fstep.sgd())


def test_a_write_into_a_plain_tensor_attribute_is_named(route):
    def forward(m, x):
        return m.b(m.a(x)) * m.calls.add_(1)

    model, loss, _ = zoo.two_layers(forward, calls=torch.zeros(()))
    with pytest.warns(UserWarning, match="wrote into its attribute calls"):
        train(route(fstep.make_step(model, loss, fstep.sgd())), batches())
    assert model.calls == 4


def quantizer(alias=lambda p: p):
    def forward(m, x):
        hidden = m.a(x)
        scores = hidden @ m.codebook.t()
        alias(m.codebook).data.mul_(0.9).add_(hidden.detach()[:1], alpha=0.1)
        return scores + m.b(hidden)

    model, loss, _ = zoo.two_layers(forward, codebook=nn.Parameter(torch.randn(3, 8), False))
    model.b.requires_grad_(False)
    return model, loss


@pytest.mark.parametrize("alias", [lambda p: p, lambda p: p[:2]], ids=["whole", "view"])
def test_a_frozen_codebook_that_is_written_through_data_moves_with_the_state(route, alias):
    (model, loss), data = quantizer(alias), batches()
    expected, own = torch_train(model, loss, data, sgd), snapshot(dict(model.state_dict()))
    step = route(fstep.make_step(model, loss, fstep.chain(fstep.skip_nonfinite(), fstep.sgd(0.1))))
    state = train(step, data)
    assert_matches(model, state, expected)
    assert state.frozen["b.weight"].data_ptr() == model.b.weight.data_ptr()
    before = snapshot(state)
    fstep.make_eval_step(model, loss)(state, data[0])
    assert_same(state, before)
    assert_refused(step(state, poisoned(data[0]))[0], before)
    assert_same(dict(model.state_dict()), own)


def test_each_microbatch_sees_what_the_last_wrote_into_a_frozen_weight(route):
    (model, loss), data = quantizer(), batches(2)
    state = train(route(fstep.make_step(model, loss, fstep.sgd(0.1), microbatches=2)), data)
    model.codebook.requires_grad_()
    copied = fstep.make_step(model, loss, fstep.sgd(0.1), microbatches=2, freeze="codebook")
    assert_close(
        dict(state.params | state.frozen),
        dict(
            train(copied, data).params | {k: v for k, v in state.frozen.items() if k != "codebook"}
        ),
    )


@pytest.mark.parametrize("alias", [lambda p: p, torch.detach, lambda p: p[:1]])
def test_a_refused_write_into_a_frozen_weight_leaves_it_as_it_was(route, alias):
    model, loss, _ = zoo.two_layers(lambda m, x: m.b(m.a(x) * alias(m.a.bias).mul_(2)))
    model.a.requires_grad_(False)
    step = route(fstep.make_step(model, loss, fstep.sgd()))
    before = snapshot(state := step.init())
    with pytest.raises(ValueError, match=r"wrote into a\.bias"):
        step(state, batch_of())
    assert_same(state, before)


def test_pruning_inside_bind_ends_with_the_block():
    model, x = mlp(), batch_of()["x"]
    expected = model(x)
    with fstep.bind(model, fstep.make_step(model, classify, fstep.sgd()).init()):
        prune.l1_unstructured(model[0], "weight", 0.5)
    assert_same(model(x), expected)


def test_a_write_through_a_view_inside_bind_is_dropped_or_named(monkeypatch):
    model = mlp()
    model[0].requires_grad_(False)
    before = snapshot(state := fstep.make_step(model, classify, fstep.sgd()).init())
    with fstep.bind(model, state):
        model.state_dict()["0.bias"].zero_()
    assert_same(state, before)
    monkeypatch.setattr(shared, "_COPIED_BY_BIND", 0)
    with pytest.raises(RuntimeError, match=r"0\.bias was written"), fstep.bind(model, state):
        model.state_dict()["0.bias"].zero_()


@pytest.mark.parametrize("copied", [0, 2**22], ids=["large", "small"])
def test_merging_adapters_inside_bind_changes_neither_state_nor_model(copied, monkeypatch):
    import peft

    monkeypatch.setattr(shared, "_COPIED_BY_BIND", copied)
    model = peft.get_peft_model(mlp(), peft.LoraConfig(target_modules=["0"], r=2))
    step, x = fstep.make_step(model, classify, fstep.sgd(1.0)), batch_of()["x"]
    before = snapshot(state := train(step, batches()))
    with fstep.bind(model, state):
        expected = model(x)
        merged = model.merge_and_unload().state_dict()
    plain = mlp()
    plain.load_state_dict(merged)
    assert_close(plain(x), expected, 1e-6)
    assert_same(state, before)
    with fstep.bind(model, state):
        assert_same(model(x), expected)
        model.load_state_dict({name: 0 * p for name, p in model.state_dict().items()})
    assert_same(state, before)


def test_steps_in_two_threads_leave_each_other_alone(route):
    def loss(model, batch):
        return sum(F.dropout(model(batch["x"])).square().mean() for _ in range(5))

    model, data, results = mlp(nn.Dropout()), batches(30), {}
    step = fstep.make_step(model, loss, fstep.sgd(0.1))
    expected = {seed: train(step, data, step.init(seed)) for seed in range(2)}
    generator = torch.get_rng_state()

    def work(seed, state):
        results[seed] = train(route(step), data, state)

    threads = [threading.Thread(target=work, args=(seed, step.init(seed))) for seed in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close(results, expected)
    assert_same(torch.get_rng_state(), generator)
    assert torch.backends.mkldnn.enabled
