"""All loops on one workload: their losses, compile times and memory, and interleaved rounds."""

import math
import shutil
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import psutil

from benchmarks.contenders import BASELINES, CONTENDERS, EAGER
from benchmarks.worker import PAUSE, Job, Worker, WorkerFailed
from benchmarks.workloads import BATCHES

Row = dict[str, Any]

CHECKED_STEPS = 2 * BATCHES  # After the first, so that the first and last loss are of one batch.
TOLERANCE = {None: 0.03, "bf16": 0.3}
SECONDS_A_TURN = 0.2


@dataclass(frozen=True)
class Plan:
    """`limit` is in seconds. With `cold`, caches are emptied and compile times are taken."""

    rounds: int
    limit: float
    cold: bool


def same_loss(losses: Sequence[float], reference: Sequence[float], tolerance: float) -> bool:
    """Whether all gaps are within a share of what the reference has learnt.

    A share of the loss itself would pass a loop that never trains, where the loss falls slowly.
    """
    allowed = tolerance * abs(reference[0] - reference[-1])
    return all(abs(a - b) <= allowed for a, b in zip(losses, reference, strict=True))


def compare(jobs: Mapping[str, Job], plan: Plan) -> dict[str, Row]:
    """A row for each job. The baselines come first, and the very first is the reference.

    Where memory cannot hold all workers, they are timed in groups, each with the baselines and
    the donating step.
    """
    rows: dict[str, Row] = {name: {} for name in jobs}
    reference = rows[next(iter(jobs))]
    waiting, workers = list(jobs), {}
    kept = (*BASELINES, "fstep-donated")
    with ExitStack() as stack:
        while waiting:
            name = waiting.pop(0)
            try:
                workers[name] = stack.enter_context(start(jobs[name], plan, rows[name]))
            except WorkerFailed as error:
                rows[name]["failed"] = str(error)
            print(f"  {name}: {rows[name].get('failed', 'ready')}", file=sys.stderr, flush=True)
            if "failed" in reference:
                return {name: row for name, row in rows.items() if row}
            if name in workers:
                losses = rows[name]["losses"], reference["losses"]
                rows[name]["same_loss"] = same_loss(*losses, TOLERANCE[jobs[name].precision])
            if not waiting or (name not in kept and not _has_room(rows)):
                steps = math.ceil(SECONDS_A_TURN / reference["rough_s"])
                _rate(take_turns(workers, steps, plan.rounds, rows), rows)
                for done in [n for n in workers if n not in kept or "failed" in rows[n]]:
                    workers.pop(done).close()
    return rows


def start(job: Job, plan: Plan, row: Row) -> Worker:
    """A worker that is ready for its turns. What is measured on the way goes into `row`."""
    is_timed = plan.cold and CONTENDERS[job.loop].compiles
    if is_timed:
        shutil.rmtree(job.cache, ignore_errors=True)
        with Worker(job, plan.limit) as first:
            row["cold_s"], _ = first.ask("first_pass")
    worker = Worker(job, plan.limit)
    row["warm_s" if is_timed else "first_call_s"], losses = worker.ask("first_pass")
    row["period"] = len(losses)
    began = time.perf_counter()
    row["losses"] = [*losses, *worker.ask("losses", CHECKED_STEPS)]
    row["rough_s"] = (time.perf_counter() - began - PAUSE) / CHECKED_STEPS
    row["peak_mb"] = worker.ask("peak_megabytes", 3)
    return worker


def take_turns(
    workers: Mapping[str, Worker], steps: int, rounds: int, rows: Mapping[str, Row]
) -> dict[str, list[float]]:
    """Seconds a step in each round. All take as many steps, to be at one point of training."""
    times: dict[str, list[float]] = {name: [] for name in workers}
    for turn in range(rounds):
        names = list(times)
        first = turn % max(len(names), 1)
        for name in names[first:] + names[:first]:
            try:
                times[name].append(workers[name].ask("turn", steps))
            except WorkerFailed as error:
                rows[name]["failed"] = str(error)
                del times[name]
    return times


def quartiles(values: Sequence[float]) -> list[float]:
    return statistics.quantiles(values, method="inclusive") if len(values) > 1 else [*values] * 3


def ratios(slower: Sequence[float], faster: Sequence[float]) -> list[float]:
    """The quartiles of the ratios within a round."""
    return quartiles([a / b for a, b in zip(slower, faster, strict=True)])


def break_even(first_pass: float, period: int, times: Sequence[float], eager: Row) -> int | None:
    """The steps after which a loop that compiles has caught up with an eager one, if it ever does.

    `first_pass` is its seconds for the first `period` steps, and `times` those a step by round.
    """
    gain = statistics.median(a - b for a, b in zip(eager["seconds"], times, strict=True))
    behind = max(first_pass - eager["first_call_s"], 0)
    return period + math.ceil(behind / gain) if gain > 0 else None


def _rate(times: Mapping[str, list[float]], rows: Mapping[str, Row]) -> None:
    def fastest(names: Sequence[str]) -> str | None:
        timed = [name for name in times if name in names]
        return min(timed, key=lambda name: statistics.median(times[name]), default=None)

    best, eager = fastest(BASELINES), fastest(EAGER)
    for name, own in times.items():
        if "seconds" not in rows[name]:  # A baseline keeps the times of its first group.
            rows[name] |= {"seconds": own, "ms": statistics.median(own) * 1e3}
            if best is not None:
                rows[name] |= {"against": best, "speed_up": ratios(times[best], own)}
            if "fstep-donated" in times:
                rows[name]["fstep_lead"] = ratios(own, times["fstep-donated"])
            if eager is not None and "cold_s" in (row := rows[name]):
                rival = rows[eager] | {"seconds": times[eager]}
                row["break_even"] = [
                    break_even(row[key], row["period"], own, rival) for key in ("cold_s", "warm_s")
                ]


def _has_room(rows: Mapping[str, Row]) -> bool:
    """For one more worker, which may need more than any so far, and for the others' steps."""
    largest = max(row.get("peak_mb") or 0 for row in rows.values())
    return psutil.virtual_memory().available / 1e6 > 2 * largest + 3000
