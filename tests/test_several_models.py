"""The recipes of docs/several-models.md, against plain PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fstep
from tests.support import assert_close, assert_matches, batches, mlp, poisoned, torch_train, train


@pytest.fixture(params=["eager", "compiled"])
def run(request, without_inductor):
    def run(function, state, data):
        if request.param == "eager":
            return train(function, data, state)
        compiled = fstep.compile(function, donate=True, fullgraph=True)
        state = train(compiled, data, state)
        assert compiled.compilations == 1
        return state

    return run


def gan():
    layers = [nn.Linear(2, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 4)]
    critic = mlp()
    nn.utils.parametrizations.spectral_norm(critic[0])
    return nn.ModuleDict({"generator": nn.Sequential(*layers), "critic": critic}).double()


def critic_loss(gan, batch):
    real, fake = gan.critic(batch["x"]), gan.critic(gan.generator(batch["z"]).detach())
    return F.softplus(-real).mean() + F.softplus(fake).mean()


def generator_loss(gan, batch):
    return F.softplus(-gan.critic(gan.generator(batch["z"]))).mean()


def gan_step(model, losses=(critic_loss, generator_loss)):
    critic = fstep.chain(fstep.skip_nonfinite(), fstep.adam(0.02, name="critic"))
    generator = fstep.chain(fstep.skip_nonfinite(), fstep.adam(0.01, name="generator"), fstep.ema())
    first = fstep.make_step(model, losses[0], critic, freeze="generator.*")
    second = fstep.make_step(model, losses[1], generator, freeze="critic.*")

    def both(state, batch):
        state, critic = first(state, batch)
        state, generator = second(state, batch)
        return state, {"critic": critic, "generator": generator}

    return both, second.init(state=first.init())


def gan_batches():
    return [batch | {"z": torch.randn(6, 2).double()} for batch in batches()]


def torch_gan(model, data):
    model = copy.deepcopy(model)
    critic = torch.optim.Adam(model.critic.parameters(), 0.02)
    generator = torch.optim.Adam(model.generator.parameters(), 0.01)
    for batch in data:
        for optimizer, loss in [(critic, critic_loss), (generator, generator_loss)]:
            if loss is generator_loss or batch["x"].isfinite().all():
                optimizer.zero_grad()
                loss(model, batch).backward()
                optimizer.step()
    return model


def test_a_gan_is_two_steps_over_one_state_and_each_skips_alone(run):
    model, data = gan(), gan_batches()
    data[1] = poisoned(data[1])
    state = run(*gan_step(model), data)
    assert_matches(model, state, torch_gan(model, data))
    assert (state.step, state.applied) == (8, 7)
    assert all(name.startswith("generator.") for name in state.opt_state["ema"]["params"])


def test_fit_trains_and_resumes_a_gan(tmp_path):
    model, data = gan(), gan_batches()
    both, first = gan_step(model)

    def flat(state, batch):
        state, metrics = both(state, batch)
        return state, {f"loss/{name}": own["loss"] for name, own in metrics.items()}

    for end in ({"steps": 6}, {"epochs": 2}):
        with fstep.Checkpointer(tmp_path) as checkpoints:
            state = fstep.fit(flat, first, data, checkpoints=checkpoints, **end)
    assert_matches(model, state, torch_gan(model, data * 2))


def test_the_two_steps_draw_different_noise(without_inductor):
    def drawing(loss):
        def with_noise(gan, batch):
            z = torch.randn(6, 2, dtype=torch.float64)
            return loss(gan, batch | {"z": z}), {"z": z.sum()}

        return with_noise

    both, state = gan_step(gan(), [drawing(critic_loss), drawing(generator_loss)])
    batch = gan_batches()[0]
    for function in (both, fstep.compile(both, fullgraph=True)):
        metrics = function(state, batch)[1]
        assert metrics["critic"]["z"] != metrics["generator"]["z"]


def distil(student, teacher, batch):
    target = teacher(batch["x"]).softmax(-1)
    return F.cross_entropy(student(batch["x"]), target)


@pytest.mark.parametrize("place", ["in the model", "in a closure"])
def test_a_student_with_a_frozen_teacher(place, run):
    teacher = mlp(nn.BatchNorm1d(8), nn.Dropout()).eval().requires_grad_(False)
    model, data, before = nn.ModuleDict({"student": mlp()}), batches(), copy.deepcopy(teacher)
    if place == "in the model":
        model["teacher"] = teacher

    def loss(model, batch):
        return distil(model.student, getattr(model, "teacher", teacher), batch)

    step = fstep.make_step(model, loss, fstep.adamw(0.1))
    state = run(step, step.init(), data)
    reference = torch_train(
        model, loss, data, lambda m: torch.optim.AdamW(m.student.parameters(), 0.1)
    )
    assert_matches(model, state, reference)
    assert_close(dict(teacher.state_dict()), dict(before.state_dict()), 0)
    assert all(name.startswith("student.") for name in state.opt_state["adamw"]["exp_avg"])


def two_losses(model, batch):
    logits = model.policy(batch["x"])
    value = model.value(torch.cat([logits.detach(), batch["x"][:, :1]], 1))
    return {"policy": F.cross_entropy(logits, batch["y"]), "value": (value - 3).square().mean()}


def test_two_optimizers_on_two_named_losses_with_a_clip_each(run):
    model, data = nn.ModuleDict({"policy": mlp(), "value": mlp()}), batches()
    transform = fstep.partition(
        policy=("policy.*", fstep.chain(fstep.clip_by_global_norm(0.1), fstep.adam(0.1))),
        value=("value.*", fstep.chain(fstep.clip_by_global_norm(1.0), fstep.sgd(0.2))),
    )
    step = fstep.make_step(model, two_losses, transform)
    state = run(step, step.init(), data[:-1])
    state, metrics = step(state, data[-1])

    reference, expected = copy.deepcopy(model), {}
    policy = torch.optim.Adam(reference.policy.parameters(), 0.1)
    value = torch.optim.SGD(reference.value.parameters(), 0.2)
    for batch in data:
        losses = two_losses(reference, batch)
        for name, optimizer, limit in [("policy", policy, 0.1), ("value", value, 1.0)]:
            optimizer.zero_grad()
            losses[name].backward()
            norm = nn.utils.clip_grad_norm_(reference[name].parameters(), limit)
            expected |= {f"loss/{name}": losses[name].detach(), f"grad_norm/{name}": norm}
            optimizer.step()
    assert_matches(model, state, reference)
    assert_close({name: metrics[name] for name in expected}, expected)
