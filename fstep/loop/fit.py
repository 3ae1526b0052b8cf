"""A whole training loop, made of the other pieces. Where it does not suit you, copy it."""

import math
import time
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any

import torch

from fstep.checkpoint.checkpointer import Checkpointer
from fstep.core import TrainState
from fstep.loop import run
from fstep.loop.bad_steps import BadSteps, check_bad_steps
from fstep.loop.callbacks import Callback, Callbacks, Evaluator, numbers_in, scores_of
from fstep.loop.data.feed import Feed
from fstep.loop.interrupts import Interrupts
from fstep.loop.loggers.base import Logger, Loggers
from fstep.loop.members import StoppedMembers, step_of
from fstep.loop.meter import Meter
from fstep.loop.out_of_memory import RetryOutOfMemory
from fstep.loop.scanned import ScannedSteps
from fstep.loop.skip_limit import SkipLimit
from fstep.loop.vote import require_same

_NO_BATCH = object()


@run.alone_without_a_mesh
def fit(
    train_step: Any,
    state: TrainState,
    loader: Any,
    *,
    steps: int | None = None,
    epochs: int | None = None,
    checkpoints: Checkpointer | None = None,
    save_every: int | None = 1000,
    loggers: Logger | Iterable[Logger] = (),
    log_every: int | None = 50,
    evaluate: Evaluator | None = None,
    evaluate_every: int | None = None,
    on_step: Callback | Iterable[Callback] = (),
    on_evaluation: Callback | Iterable[Callback] = (),
    max_skip_streak: int | None = 100,
    max_microbatches: int | None = None,
    bad_steps: BadSteps | None = None,
    steps_per_call: int = 1,
) -> TrainState:
    """Train until `state.step` reaches `steps` or the loader has run `epochs` times.

    With `checkpoints`, it goes on where the last run stopped. Logging, evaluation and saving
    happen every so many steps, and at the end. SIGTERM and Ctrl-C save before they take effect.
    With a step that has a mesh, every rank calls it, and what ends the run on one ends it on all.

    With a `sweep` and a stacked state, each value has an entry for each member. A member that is
    stuck, or for which a callback returns `True` in a tensor, stops alone and stays as it is then.

    Args:
        train_step: A step, compiled or not, or any function `(state, batch) -> (state, metrics)`.
        state: The first state. With `checkpoints`, the newest saved one takes its place.
        loader: Any iterable of batches. `Feed` says how each kind resumes.
        steps: The value of `state.step` at which to stop.
        epochs: The number of passes over the loader at which to stop.
        checkpoints: It is also given every evaluated state, and so can keep the best.
        save_every: The number of steps between two saves.
        loggers: They get the training metrics, the scores and `epoch`, and are closed at the end.
        log_every: The number of steps between two rows of the log.
        evaluate: `state -> {name: score}`. The scores are known as "eval/<name>" from there on.
        evaluate_every: The number of steps between two evaluations.
        on_step: Called as `f(state, metrics)`. It may return the next state, or `True` to end the
            run for good. One with a `state_dict` is saved with the run.
        on_evaluation: The same, as `f(state, scores)`. `EarlyStopping` is one.
        max_skip_streak: The number of skipped steps in a row at which to give up, or `None`.
        max_microbatches: The most microbatches to try when memory runs out.
        bad_steps: Saves the state and the batch of skipped steps, for `explain`.
        steps_per_call: The most steps to run as one `scan`. Nothing else changes: a call ends
            where something is due. It cannot go with `on_step` or `bad_steps`.

    Returns:
        The last state.

    Raises:
        ValueError: Neither `steps` nor `epochs` is given, or the loader gives no batch.
        CheckpointError: A save fails, or another live process saves in the same directory.
        FloatingPointError: `max_skip_streak` steps in a row were skipped.
        torch.OutOfMemoryError: A step does not fit, also at the second try.

    >>> import fstep, torch
    >>> model, loss_fn = {"w": torch.zeros(())}, lambda m, x: (m["w"] - x) ** 2
    >>> step = fstep.make_step(model, loss_fn, fstep.sgd(0.25))
    >>> fit(step, step.init(), [torch.tensor(8.0)], epochs=3).params["w"]
    tensor(7.)
    """
    run.check_arguments(state, steps, epochs, checkpoints, evaluate, evaluate_every, on_evaluation)
    check_bad_steps(bad_steps)
    run.check_calls(state, steps_per_call, on_step, bad_steps)
    require_same(
        "`fit`", steps=steps, epochs=epochs, save_every=checkpoints and save_every,
        evaluate_every=evaluate and (evaluate_every or "the end"), max_skip_streak=max_skip_streak,
        steps_per_call=steps_per_call, log_every=steps_per_call > 1 and log_every,
    )  # fmt: skip
    state, saved = run.resume(checkpoints, state)
    step = RetryOutOfMemory(train_step, max_microbatches=max_microbatches)
    skips = None if max_skip_streak is None else SkipLimit(max_skip_streak, step=step)
    stopped, waiting = StoppedMembers(state), ScannedSteps(step)
    stopped.add(saved.get("stopped", ()), state)
    stopped.require_same_step(state)
    feed, meter = Feed(loader, state, epochs=epochs), Meter(members=stopped.size)
    log = Loggers(*loggers) if isinstance(loggers, Iterable) else Loggers(loggers)
    after_step, after_evaluation = Callbacks(on_step), Callbacks(on_evaluation)
    intervals = run.Intervals(state, log=log_every, evaluate=evaluate_every, save=save_every)
    parts: dict[str, Any] = {
        "step": step, "feed": feed, "meter": meter, "loggers": log, "chores": intervals,
        "on_step": after_step, "on_evaluation": after_evaluation,
    }  # fmt: skip
    for name in parts.keys() & saved.keys():
        parts[name].load_state_dict(saved[name])
    total = min((end for end in (steps, feed.total) if end is not None), default=None)
    first, has_stopped = step_of(state), after_evaluation.all_stop(wait=True)
    has_stopped |= stopped.are_all
    if not saved:
        run.warn_if_over(state, total)

    def save(state: TrainState, scores: Mapping[str, Any]) -> None:
        intervals.mark_done("save", step_of(state))
        if checkpoints is not None:
            extra = run.extra_of(parts)
            extra["fit"] |= {"stopped": stopped.indices} if stopped.indices else {}
            checkpoints.save(stopped.put_back(state), numbers_in(scores, stopped.size), extra)

    def write(values: Mapping[str, Any], n: int) -> None:
        row = {**stopped.left_out_of(values), "epoch": feed.epoch}
        log.log(
            row, step=n if stopped.size is None else torch.full((stopped.size,), n, device="cpu")
        )

    def load_more(n: int, stride: int) -> None:
        """Batches for the steps before anything is due. Each moves the count on by `stride`."""
        looks = math.inf if skips is None else skips.next_look(n)
        end = min(intervals.next_due(n), looks, math.inf if steps is None else steps)
        while len(waiting) < steps_per_call and n < n + len(waiting) * stride < end:
            if feed.is_over or interrupts.received or (batch := take()) is _NO_BATCH:
                return
            if not waiting.add(batch):
                return

    def take() -> Any:
        try:
            return next(feed)
        except Exception:
            if not (feed.is_over or interrupts.received):  # A signal may kill the workers.
                raise
            intervals.make_due("save")
            return _NO_BATCH

    stride, last_scores = 0, None

    with Interrupts() as interrupts, log, closing(feed):
        while True:
            n, scores = step_of(state), None
            is_last = after_step.all_stop() or feed.is_over or (steps is not None and n >= steps)
            is_last |= stopped.are_all and not has_stopped
            must_evaluate = evaluate is not None and intervals.is_due("evaluate", n, now=is_last)
            if intervals.is_due("log", n, now=is_last or must_evaluate):
                write(meter.read(), n)
                meter.reset()
                intervals.mark_done("log", n)
            try:
                with interrupts.abandoning():
                    if evaluate and must_evaluate and not interrupts.received:
                        state = stopped.put_back(state)
                        last_scores = scores = scores_of(evaluate, state)
                if scores is not None:
                    write(scores, n)
                    state = after_evaluation(state, scores)
                    stopped.add(after_evaluation.members_to_stop, state)
                    has_stopped = after_evaluation.all_stop(wait=True) or stopped.are_all
                    intervals.mark_done("evaluate", n)
            except Exception:
                save(state, {})  # A mistake in the evaluation must cost no training.
                raise
            must_leave = is_last or has_stopped or bool(interrupts.received)
            if scores is not None or intervals.is_due("save", n, now=must_leave):
                save(state, scores or {})
            if must_leave:
                break

            began = time.perf_counter()
            if (batch := take()) is _NO_BATCH:
                continue
            if steps_per_call > 1 and waiting.add(batch):
                load_more(n, stride)
            loaded = time.perf_counter()
            if steps_per_call > 1:
                state, each, batch = waiting.run(state)
            else:
                state, *each = step(state, batch)
            times = (loaded - began) / len(each), (time.perf_counter() - loaded) / len(each)
            for metrics in each:
                meter.add(metrics, data_time=times[0], step_time=times[1])
            stride = (step_of(state) - n) // len(each)
            log.progress(step_of(state), total=total)
            if bad_steps is not None:
                bad_steps.check(state, metrics, batch)
            if skips is not None:
                skips.stuck.update(stopped.indices)
                skips.check(state, metrics, batch)
                stopped.add(skips.stuck, state)
            if after_step:
                state = after_step(stopped.put_back(state), metrics)
                stopped.add(after_step.members_to_stop, state)
            if checkpoints is not None and n == first:
                run.rehearse_save(checkpoints, state, parts)
        state = stopped.put_back(state)
        if last_scores and (ranking := run.ranking_of(state, last_scores, checkpoints)):
            log.log({"ranking": ranking}, step=n)
        if checkpoints is not None:
            checkpoints.close()
        after_step.close()
        after_evaluation.close()
    run.warn_of_unfinished_windows(state)
    return state
