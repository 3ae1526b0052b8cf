"""A checkpoint that does not fit is refused, unless the leaves to take are named."""

import pytest
import torch

import fstep
from tests.checkpoint.common import assert_same, contents, make_model, make_step, tiny, train

WEIGHTS = ["params", "frozen", "buffers"]


@pytest.fixture(scope="module")
def trained():
    step = make_step(make_model())
    return train(step, step.init(), 3)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory, trained):
    with fstep.Checkpointer(tmp_path_factory.mktemp("run")) as checkpoints:
        checkpoints.save(trained)
    return checkpoints


def test_every_difference_is_listed(checkpoints, trained):
    params = {name: p for name, p in trained.params.items() if name != "norm.bias"}
    params |= {"head.weight": params["head.weight"].T, "head.bias": params["head.bias"].double()}
    with pytest.raises(ValueError, match="does not fit") as refusal:
        checkpoints.resume(trained.replace(params=params, carry=torch.ones(1)))
    assert str(refusal.value).splitlines()[1:-1] == [
        "  params/head.weight is float32[2, 4] in the checkpoint and float32[4, 2] in the state",
        "  params/head.bias is float32[2] in the checkpoint and float64[2] in the state",
        "  carry is absent in the checkpoint and float32[1] in the state",
        "  params/norm.bias is float32[4] in the checkpoint and absent in the state",
    ]


def test_a_misfit_is_no_reason_to_take_an_older_checkpoint(tmp_path):
    checkpoints = fstep.Checkpointer(tmp_path)
    checkpoints.save(tiny(1))
    checkpoints.save(tiny(2, size=5))
    with pytest.raises(ValueError, match="step_00000002 does not fit"):
        checkpoints.resume(tiny(0))


def test_weights_only_into_another_optimizer(checkpoints, trained):
    like = fstep.make_step(make_model(seed=1), lambda m, x: m(x).sum(), fstep.sgd()).init()
    state, report = checkpoints.restore_partial(like=like, only=WEIGHTS)
    assert_same(state, like.replace(**{field: getattr(trained, field) for field in WEIGHTS}))
    assert report.left_out == ("opt_state/sgd/count", "step", "applied", "skip_streak", "rng")
    assert "opt_state/ema/params/head.weight" in report.unused
    assert "from step 3" in str(report)


def test_all_but_a_new_head(checkpoints, trained):
    step = make_step(make_model(classes=5, seed=1))
    like = step.init()
    state, report = checkpoints.restore_partial(like=like, skip="head.*")
    leaves = zip(*map(fstep.tree.leaves, (state, like, trained)), strict=True)
    for path, (found, fresh, old) in zip(fstep.tree.paths(state), leaves, strict=True):
        assert torch.equal(found, fresh if path[-1].startswith("head.") else old), path
    assert report.left_out == report.unused
    assert len(report.left_out) == 10
    assert int(train(step, state, 4).applied) == 4


def test_a_partial_restore_is_strict_about_what_it_takes(checkpoints, trained):
    with pytest.raises(ValueError, match=r"params/head\.bias is float32\[2\] in the checkpoint"):
        checkpoints.restore_partial(like=make_step(make_model(classes=5)).init(), only=WEIGHTS)
    with pytest.raises(ValueError, match=r"'haed\.\*' matches no"):
        checkpoints.restore_partial(like=trained, skip="haed.*")
    with pytest.raises(ValueError, match="nothing to restore"):
        checkpoints.restore_partial(like=trained, only="params", skip=lambda name, leaf: True)


def test_weights_may_have_been_frozen_or_thawed_since(checkpoints, trained):
    model = make_model(seed=1)
    model.base.requires_grad_(True)
    model.norm.requires_grad_(False)
    state, _ = checkpoints.restore_partial(like=make_step(model).init(), only=WEIGHTS)
    assert torch.equal(state.params["base.weight"], trained.frozen["base.weight"])
    assert torch.equal(state.frozen["norm.weight"], trained.params["norm.weight"])


def test_frozen_weights_share_the_modules_memory_unless_they_differ(checkpoints, trained):
    same, other = make_model(), make_model(seed=1)
    state = checkpoints.restore(like=make_step(same).init())
    assert state.frozen["base.weight"].data_ptr() == same.base.weight.data_ptr()
    assert_same(checkpoints.restore(like=make_step(other).init()), trained)
    assert torch.equal(other.base.weight, make_model(seed=1).base.weight)


def test_unsaved_frozen_weights_take_no_room_and_are_checked(tmp_path):
    base = torch.arange(100_000.0)
    state = tiny(1).replace(frozen={"base": base, "odd": torch.ones(3)})
    with fstep.Checkpointer(tmp_path, save_frozen=False) as checkpoints:
        checkpoints.save(state)
    size = sum(map(len, contents(tmp_path).values()))
    assert size < 40_000
    like = tiny(0).replace(frozen={"base": base.clone(), "odd": torch.ones(3)})
    assert_same(fstep.Checkpointer(tmp_path).resume(like), state)

    like.frozen["base"][77] += 1
    with pytest.raises(ValueError, match="other frozen weights than these: frozen/base\\."):
        checkpoints.resume(like)
    assert int(checkpoints.restore_partial(like=like, skip="frozen")[0].step) == 1
    with pytest.raises(ValueError, match=r"frozen/base is float32\[100000\] in the checkpoint"):
        checkpoints.resume(like.replace(frozen=like.frozen | {"base": base[1:]}))


def test_the_checksum_of_unsaved_weights_is_that_of_the_moment_of_the_save(tmp_path):
    base = torch.zeros(64)
    with fstep.Checkpointer(tmp_path, save_frozen=False) as checkpoints:
        for step in (1, 2):
            checkpoints.save(tiny(step).replace(frozen={"base": base}))
            base.data[5] += 1  # As merging an adapter does.
    for step in (1, 2):
        base[5] = step - 1
        found = checkpoints.restore(like=tiny(0).replace(frozen={"base": base}), step=step)
        assert found.step == step


ONES = torch.ones(3, 2)


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (None, ONES),
        (None, (ONES, {"a/b": 2 * ONES, "": (3 * ONES,)})),
        ([torch.zeros(8, 2)], [ONES.bfloat16()]),
    ],
)
def test_a_carry_may_have_begun_as_none_or_in_another_shape(tmp_path, first, later):
    step = fstep.make_step(
        {"w": ONES}, lambda m, _: (m["w"].sum(), {"carry": later}), fstep.sgd(), carry=first
    )
    state, _ = step(step.init(), ONES)
    with fstep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(state)
        found = checkpoints.resume(step.init())
    assert_same(found, state)
    assert type(found.carry) is type(state.carry)


def test_a_carry_that_its_names_cannot_rebuild_is_refused(tmp_path):
    with fstep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(tiny(1).replace(carry=[None, ONES]))
        with pytest.raises(ValueError, match="carry/1 is float32"):
            checkpoints.resume(tiny(0))
