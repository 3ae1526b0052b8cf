"""Tasks on groups of ranks, against one process that sums their weighted losses."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import fstep
from fstep.distributed.sharding import local_part
from tests.parallel.common import (
    assert_identical_on_all_ranks,
    assert_same_metrics,
    masked,
    routed,
    share,
)
from tests.parallel.ranks import mesh_of, on_ranks
from tests.support import (
    assert_close,
    assert_matches,
    assert_refused,
    batch_of,
    full_chain,
    poisoned,
    torch_train,
    train,
)


def model_of(*in_head):
    heads = {"a": nn.Linear(8, 3), "b": nn.Sequential(*in_head, nn.Linear(8, 3))}
    return nn.ModuleDict({"trunk": nn.Linear(4, 8), **heads}).double()


def first(model, batch):
    logits = model["a"](model["trunk"](batch["x"]).tanh())
    accuracy = (logits.argmax(1) == batch["y"]).double().mean()
    return F.cross_entropy(logits, batch["y"]), {"accuracy": accuracy}


def second(model, batch):
    features = model["trunk"](batch["x"])
    terms = {
        "tokens": masked(model["b"], batch | {"x": features}),
        "size": features.square().mean(),
    }
    return terms, {"largest": fstep.Max(features.max())}


def summed(model, batch):
    terms = second(model, batch["b"])[0]
    return first(model, batch["a"])[0] + 0.3 * (terms["tokens"].value + terms["size"])


def tasks_on(a=None, b=None):
    return fstep.Tasks(
        a=fstep.Task(first, head="a.*", ranks=a),
        b=fstep.Task(second, head="b.*", ranks=b, weight=0.3),
    )


def data_of(count=3):
    return [{"a": batch_of(5), "b": batch_of(9)} for _ in range(count)]


def clipped_adamw():
    return fstep.chain(fstep.clip_by_global_norm(0.1), fstep.adamw(0.01))


def by_torch(model, data):
    return torch_train(
        model,
        summed,
        data,
        lambda m: torch.optim.AdamW(m.parameters(), 0.01),
        before=lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.1),
    )


@pytest.mark.parametrize("microbatches", [1, 7])
def test_one_process_sums_the_weighted_losses(microbatches, without_inductor):
    model, data = model_of(), data_of()
    step = fstep.make_step(model, tasks_on([0], [1]), clipped_adamw(), microbatches=microbatches)
    assert_matches(model, train(step, data), by_torch(model, data))
    _, metrics = fstep.compile(step, fullgraph=True)(step.init(), data[0])
    assert_close(metrics["loss"].value, summed(model, data[0]).detach())
    assert_close(metrics["a/loss"].value, first(model, data[0]["a"])[0].detach())
    assert [float(metrics[k]) for k in ("examples", "a/examples", "b/examples")] == [14, 5, 9]


LAYOUTS = {
    "apart": (([0], [1]), {"a": (5, 0), "b": (0, 9)}),
    "two and one": (([0, 2], [1]), {"a": (1, 0, 4), "b": (0, 9, 0)}),
    "an idle rank": (([0], [1, 2]), {"a": (5, 0, 0), "b": (0, 0, 9)}),
    "together": ((None, None), {"a": (5, 0), "b": (2, 7)}),
}


@pytest.mark.parametrize(
    ("shard", "route", "microbatches"),
    [
        (None, "eager", 1),
        (None, "compiled", 1),
        ("params", "compiled", 2),
        ("optimizer", "eager", 2),
    ],
)
@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks(lambda layout, **_: len(LAYOUTS[layout][1]["a"]))
def test_groups_of_ranks_equal_one_process(layout, shard, route, microbatches):
    (ranks, sizes), model, data = LAYOUTS[layout], model_of(), data_of()
    tasks = tasks_on(*ranks)
    alone = fstep.make_step(model, tasks, clipped_adamw())
    step = routed(alone.replace(mesh=mesh_of(), shard=shard, microbatches=microbatches), route)
    state, expected = step.init(), alone.init()
    for batch in data:
        state, metrics = step(state, {k: share(batch[k], sizes[k]) for k in tasks.local})
        expected, wanted = alone(expected, batch)
        assert_same_metrics(metrics, wanted)
    assert_matches(model, state, by_torch(model, data))
    assert_identical_on_all_ranks(state)
    if layout != "together":
        held = [local_part(x).numel() for x in fstep.tree.leaves(state) if x.shape == (3, 8)]
        assert sorted(held) == [0] * 3 + [24] * 3  # A head and its moments, on its own ranks.


@on_ranks(3, inductor=True)
def test_a_heads_batch_norm_stays_within_its_group():
    model, tasks = model_of(nn.BatchNorm1d(8)), tasks_on([0], [1, 2])
    sizes = {"a": (5, 0, 0), "b": (0, 3, 6)}
    alone, data = fstep.make_step(model, tasks, full_chain()), data_of()
    step = routed(alone.replace(mesh=mesh_of(), sync_batch_norm=True), "compiled")
    state = train(step, [{k: share(batch[k], sizes[k]) for k in tasks.local} for batch in data])
    assert_close(fstep.unshard(state), train(alone, data))


@on_ranks(2)
def test_a_nan_in_one_task_skips_all():
    step = fstep.make_step(model_of(), tasks_on([0], [1]), full_chain(), mesh=mesh_of())
    before = step.init()
    batch = {"b": poisoned(batch_of())} if dist.get_rank() else {"a": batch_of()}
    state, metrics = step(before, batch)
    assert metrics["skipped"]
    assert_refused(fstep.unshard(state), fstep.unshard(before))


@on_ranks(2)
def test_evaluation_reports_every_task_on_every_rank():
    model, tasks, (batch,) = model_of(), tasks_on([0], [1]), data_of(1)
    state = fstep.make_step(model, tasks, full_chain(), mesh=mesh_of()).init()
    eval_step = fstep.make_eval_step(model, tasks)
    metrics = eval_step.replace(mesh=mesh_of())(state, {k: batch[k] for k in tasks.local})
    assert_same_metrics(metrics, eval_step(fstep.unshard(state), batch))


@on_ranks(2)
def test_wrong_divisions_are_refused():
    def make(tasks):
        return fstep.make_step(model_of(), tasks, fstep.sgd(), mesh=mesh_of())

    for ranks in [([0], [0]), ([0], [0, 1]), ([0], [1, 2])]:
        with pytest.raises(ValueError, match="needs a task"):
            make(tasks_on(*ranks))
    crossed = {"a": fstep.Task(first, head="b.*", ranks=[0]), "b": fstep.Task(second, ranks=[1])}
    crossed["b"] = fstep.Task(second, head="a.*", ranks=[1])
    step = make(fstep.Tasks(**crossed))
    with pytest.raises(ValueError, match=f"rank {dist.get_rank()} depends on"):
        step(step.init(), {"ab"[dist.get_rank()]: batch_of()})
    with pytest.raises(ValueError, match="but its batch has a, b"):
        step(step.init(), data_of(1)[0])


def test_wrong_tasks_and_batches_are_refused():
    with pytest.raises(TypeError, match=r"fstep\.Task"):
        fstep.Tasks(a=first)
    with pytest.raises(ValueError, match="weight"):
        fstep.Task(first, weight=-1)
    step = fstep.make_step(model_of(), tasks_on(), fstep.sgd())
    with pytest.raises(TypeError, match="dict by task"):
        step(step.init(), batch_of())
