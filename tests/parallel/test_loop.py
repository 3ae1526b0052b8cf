"""Data, evaluation, logging and `fit` among ranks."""

import json
import os
import signal

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler

import fstep
from tests.loop.common import Augmented, Rows, loss_fn, make_model, make_step
from tests.parallel.common import assert_identical_on_all_ranks, everyones
from tests.parallel.ranks import Ranks, mesh_of, on_ranks
from tests.parallel.test_tasks import model_of, tasks_on
from tests.support import assert_close, assert_same, batch_of, classify, full_chain, mlp, poisoned


def examples_of(count):
    batch = batch_of(count)
    return [{"x": x, "y": y} for x, y in zip(batch["x"], batch["y"], strict=True)]


@on_ranks(3)
def test_the_shares_of_a_batch_are_the_batch_of_one_process():
    with fstep.alone():
        whole = fstep.StepLoader(Augmented(9), 4, seed=3, stop=6)
    own = list(fstep.StepLoader(Augmented(9), 4, seed=3, stop=6))
    assert [len(batch["x"]) for batch in own[:3]] == [[2, 2, 1], [1, 1, 0], [1, 1, 0]][
        dist.get_rank()
    ]
    for expected, *parts in zip(whole, *everyones(own), strict=True):
        assert_same(fstep.tree.map(lambda *rows: torch.cat(rows), *parts), expected)


def scored(model, batch):
    logits = model(batch["x"])
    aux = {"logits": fstep.Output(logits), "most": fstep.Max(logits.max())}
    return F.cross_entropy(logits, batch["y"]), aux | {"labels": fstep.Sum(batch["y"].sum())}


@pytest.mark.parametrize("kind", ["by step", "padding sampler", "uneven lists"])
@pytest.mark.parametrize("count", [2, 11])
@on_ranks(3)
def test_evaluate_is_exact_over_a_set_that_does_not_divide(count, kind):
    model, data = mlp(), examples_of(count)
    whole = torch.utils.data.default_collate(data)
    loader = {
        "by step": fstep.StepLoader(data, 5, shuffle=False),
        "padding sampler": DataLoader(data, 2, sampler=DistributedSampler(data)),
        "uneven lists": list(DataLoader(data, 2))[dist.get_rank() :: 2] * (dist.get_rank() < 2),
    }[kind]
    step = fstep.make_step(model, classify, full_chain(), mesh=mesh_of(), shard="params")
    eval_step = fstep.compile(fstep.make_eval_step(model, scored, weights="ema", mesh=mesh_of()))
    scores = fstep.evaluate(eval_step, step.init(), loader, gather=True)

    logits, expected = scores.pop("logits").tree, model(whole["x"]).detach()
    assert scores == pytest.approx(
        {
            "loss": float(F.cross_entropy(expected, whole["y"])),
            "examples": count,
            "most": float(expected.max()),
            "labels": int(whole["y"].sum()),
        },
        rel=1e-12,
    )
    if kind == "padding sampler":  # It shuffles.
        logits, expected = logits.sort(0).values, expected.sort(0).values
    assert_close(logits, expected)


@on_ranks(2)
def test_a_share_of_the_data_is_refused_without_a_mesh():
    model, loader = mlp(), fstep.StepLoader(examples_of(8), 4)
    step = fstep.make_step(model, classify, fstep.sgd())
    with pytest.raises(ValueError, match=r"Pass mesh=\.\.\. to make_eval_step"):
        fstep.evaluate(fstep.make_eval_step(model, classify), step.init(), loader)
    with pytest.raises(ValueError, match=r"Pass mesh=\.\.\. to make_step"):
        fstep.fit(step, step.init(), loader, steps=2)
    if dist.get_rank() == 1:  # A rank may work by itself, without the others.
        assert fstep.fit(step, step.init(), [batch_of()], steps=2).step == 2


@on_ranks(2)
def test_an_error_in_one_ranks_evaluation_reaches_the_other():
    model, batch = mlp(), batch_of() if dist.get_rank() else {"x": batch_of()["x"]}
    state = fstep.make_step(model, classify, fstep.sgd(), mesh=mesh_of()).init()
    with pytest.raises(fstep.RankError if dist.get_rank() else KeyError, match="'y'"):
        fstep.evaluate(fstep.make_eval_step(model, classify, mesh=mesh_of()), state, [batch])


@pytest.mark.parametrize("shard", [None, "params"])
@on_ranks(3)
def test_fit_equals_one_process_and_only_rank_0_logs(shard, tmp_path):
    model, data, validation = mlp(), examples_of(9), examples_of(7)

    def run(name, **options):
        step = fstep.make_step(model, classify, full_chain(), shard=shard, **options)
        eval_step = fstep.make_eval_step(model, classify, **options)
        held_out, rows = fstep.StepLoader(validation, 4), Rows()
        state = fstep.fit(
            step,
            step.init(),
            fstep.StepLoader(data, 4),
            epochs=2,
            loggers=[rows, fstep.JsonLinesLogger(tmp_path / name)],
            log_every=2,
            evaluate=lambda state: fstep.evaluate(eval_step, state, held_out),
            evaluate_every=3,
        )
        return fstep.unshard(state), rows.rows

    state, rows = run("all.jsonl", mesh=mesh_of())
    with fstep.alone():
        expected, wanted = run(f"{dist.get_rank()}.jsonl")
    assert_close(state, expected)
    assert rows == ([] if dist.get_rank() else [pytest.approx(row) for row in wanted])
    dist.barrier()
    logged = map(json.loads, (tmp_path / "all.jsonl").read_text().splitlines())
    assert [row["step"] for row in logged] == [row["step"] for row in wanted]


@on_ranks(3)
def test_fit_and_evaluate_take_a_loader_for_each_task():
    model, tasks = model_of(), tasks_on([0, 1], [2])
    data = {"a": examples_of(7), "b": examples_of(12)}

    def run(**options):
        loaders = {k: fstep.StepLoader(data[k], 3, ranks=tasks[k].ranks) for k in tasks}
        step = fstep.make_step(model, tasks, full_chain(), **options)
        state = fstep.fit(step, step.init(), loaders, steps=5)
        scores = fstep.evaluate(fstep.make_eval_step(model, tasks, **options), state, loaders)
        return fstep.unshard(state), scores

    state, scores = run(mesh=mesh_of())
    with fstep.alone():
        expected, wanted = run()
    assert_close(state, expected)
    assert scores == pytest.approx(wanted)
    assert (scores["a/examples"], scores["b/examples"]) == (7, 12)
    assert scores["loss"] == pytest.approx(sum(v for k, v in scores.items() if k[:5] == "loss/"))


@on_ranks(2)
def test_a_histogram_counts_all_rows_once():
    step = fstep.make_step(mlp(), classify, fstep.sgd(), mesh=mesh_of(), shard="params")
    weight = step.init().params["0.weight"]
    assert vars(fstep.Histogram(weight)) == vars(fstep.Histogram(fstep.unshard(weight)))


@on_ranks(2)
def test_what_ends_the_run_on_one_rank_ends_it_on_all():
    def stop(state, metrics):
        return dist.get_rank() == 1 and int(state.step) == 3

    step, loader = make_step(mesh=mesh_of()), fstep.StepLoader(Augmented(), 4)
    callbacks = [stop] if dist.get_rank() else []
    assert fstep.fit(step, step.init(), loader, steps=50, on_step=callbacks).step == 4
    options = {"evaluate": lambda state: {}, "evaluate_every": 3, "on_evaluation": stop}
    assert fstep.fit(step, step.init(), loader, steps=50, **options).step == 3
    with pytest.raises(ValueError, match="same steps"):
        fstep.fit(step, step.init(), loader, steps=5 + dist.get_rank())


@on_ranks(2)
def test_loaders_of_unequal_length_end_together():
    step = fstep.make_step(mlp(), classify, fstep.sgd(), mesh=mesh_of())
    loader = [batch_of()] * (2 + dist.get_rank())
    with pytest.warns(RuntimeWarning, match="ends before"):
        assert fstep.fit(step, step.init(), loader, epochs=2).step == 4


@pytest.mark.parametrize("during", ["a step", "an evaluation"])
@on_ranks(3)
def test_a_sigterm_to_one_rank_makes_all_save_the_same_step(during, tmp_path):
    step, loader = make_step(mesh=mesh_of(), shard="params"), fstep.StepLoader(Augmented(), 4)
    eval_step = fstep.make_eval_step(make_model(), loss_fn, mesh=mesh_of())

    def run(directory, signal_at=None):
        def send(state, when):
            if dist.get_rank() == 1 and (int(state.step), when) == (signal_at, during):
                os.kill(os.getpid(), signal.SIGTERM)

        def evaluate(state):
            send(state, "an evaluation")
            return fstep.evaluate(eval_step, state, loader)

        options = {"evaluate": evaluate, "evaluate_every": 4}
        options["on_step"] = lambda state, metrics: send(state, "a step")
        checkpoints = fstep.Checkpointer(tmp_path / directory)
        return fstep.fit(step, step.init(), loader, steps=9, checkpoints=checkpoints, **options)

    with pytest.raises(SystemExit, match="143"):
        run("stopped", signal_at=4 if during == "an evaluation" else 5)
    assert fstep.Checkpointer(tmp_path / "stopped").steps()[-1] == (6 if during == "a step" else 4)
    assert_same(fstep.unshard(run("stopped")), fstep.unshard(run("whole")))


def until_rank_1_fails(fault, route):
    step = fstep.make_step(mlp(), classify, full_chain(), mesh=mesh_of(), shard="params")
    step = fstep.compile(step, donate=True) if route == "compiled" else step
    state, _ = step(step.init(), batch_of())
    if dist.get_rank() == 1 and fault == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    if dist.get_rank() != 1:
        step(state, batch_of())


@pytest.mark.parametrize(("fault", "route"), [("dies", "compiled"), ("goes quiet", "eager")])
def test_a_lost_rank_ends_the_others_with_an_error(fault, route):
    with Ranks(3, timeout=60 if fault == "dies" else 5) as ranks:
        ranks.start(until_rank_1_fails, fault, route)
        outcomes = ranks.outcomes()
    assert outcomes.pop(1)[0] == ("died" if fault == "dies" else "returned")
    assert all(kind == "raised" and "RankError" in text for kind, text in outcomes)


@pytest.mark.parametrize("shard", ["optimizer", "params"])
@on_ranks(2)
def test_running_out_of_memory_is_retried_only_before_a_collective(shard):
    def hungry(model, batch):
        if len(batch["x"]) > 4 and (dist.get_rank() or shard == "params"):
            raise torch.OutOfMemoryError
        return classify(model, batch)

    step = fstep.make_step(mlp(), hungry, full_chain(), mesh=mesh_of(), shard=shard)
    retrying, state, batch = (
        fstep.RetryOutOfMemory(step, max_microbatches=4),
        step.init(),
        batch_of(),
    )
    if shard == "params":  # They are gathered before the forward pass.
        with pytest.raises(torch.OutOfMemoryError, match="after a collective"):
            retrying(state, batch)
        return
    with pytest.warns(RuntimeWarning, match="2 microbatches") if dist.get_rank() else fstep.alone():
        new, _ = retrying(state, batch)
    assert_identical_on_all_ranks(new)
    assert_close(fstep.unshard(new), fstep.unshard(step.replace(loss_fn=classify)(state, batch)[0]))


@on_ranks(2)
def test_a_stuck_run_is_explained_on_the_rank_that_has_the_fault(tmp_path):
    step = fstep.make_step(mlp(), classify, full_chain(), mesh=mesh_of(), shard="params")
    batch = poisoned(batch_of()) if dist.get_rank() else batch_of()
    bad_steps = fstep.BadSteps(tmp_path, limit=1)
    with pytest.raises(FloatingPointError, match=r"gradient of 0\.weight"):
        fstep.fit(step, step.init(), [batch], steps=5, max_skip_streak=2, bad_steps=bad_steps)
    state, saved = bad_steps.load(like=step.init())
    assert fstep.explain(step, state, saved).place == ("batch" if dist.get_rank() else None)
    assert bad_steps.load(like=state, rank=1)[1]["x"].isnan().any()


@on_ranks(2)
def test_a_profile_has_the_same_parts():
    step = fstep.make_step(model_of(), tasks_on([0], [1]), fstep.adam(), mesh=mesh_of())
    parts = fstep.profile(step, step.init(), {"ab"[dist.get_rank()]: batch_of()}, repeats=1).parts
    assert list(parts) == ["forward", "backward", "adam", "commit", "other"]
