"""Time fstep beside DDP and FSDP2, on gloo ranks of one thread: `python -m benchmarks.distributed`.

Also measures what a rank holds, and what it sends by the loopback interface's own count.
`--link 200` adds the delay of a link of 200 MB a second. On it, the loops called `-no-overlap` wait
for each collective as they start it. `fstep-alone` has no mesh, and is there for its compile time.
"""

import argparse
import math
import os
import statistics
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from benchmarks import rank_loops
from benchmarks.comparison import (
    CHECKED_STEPS,
    SECONDS_A_TURN,
    TOLERANCE,
    Row,
    ratios,
    same_loss,
    take_turns,
)
from benchmarks.contenders import Contender
from benchmarks.rank_loops import LOOPS, OTHER_LOOPS
from benchmarks.rank_workloads import WORKLOADS
from benchmarks.slow_link import SlowLink
from benchmarks.worker import Job, Runner, Worker, ask_all, preload
from benchmarks.workloads import Workload

LIMIT = 600
COLUMNS = "workload", "loop", "ms a step", "over DDP", "over FSDP2", "sent, MB", "held, MB"
COLUMNS += "peak, MB", "first call, s", "loss"


@dataclass(frozen=True)
class RankJob(Job):
    rank: int = 0
    size: int = 2
    store: str = ""
    link: float | None = None

    def contender(self) -> Contender:
        return Contender(self._joined)

    def runner(self) -> Runner:
        torch.set_num_threads(1)
        return RankRunner(self)

    def _joined(self, work: Workload) -> Any:
        dist.init_process_group("gloo", f"file://{self.store}", None, self.size, self.rank)
        batches = work.batches[self.rank :] + work.batches[: self.rank]
        if self.link is not None:
            rank_loops.links.append(
                SlowLink(self.link * 1e6, overlaps="no-overlap" not in self.loop)
            )
            rank_loops.links[0].install()
        yield from (LOOPS | OTHER_LOOPS)[self.loop].loop(replace(work, batches=batches))


class RankRunner(Runner):
    def held_megabytes(self) -> float:
        return rank_loops.held["bytes"] / 1e6


class Team:
    """The ranks of one loop. It answers as its slowest or largest does."""

    def __init__(self, job: RankJob, stack: ExitStack) -> None:
        jobs = [replace(job, rank=rank) for rank in range(job.size)]
        self.workers = [stack.enter_context(Worker(own, LIMIT)) for own in jobs]

    def ask(self, method: str, *arguments: Any) -> float:
        return max(ask_all(self.workers, method, *arguments))

    def measure(self) -> Row:
        """DDP and FSDP2 report each rank's own loss, and fstep the mean already."""
        first_calls = ask_all(self.workers, "first_pass")
        later = ask_all(self.workers, "losses", CHECKED_STEPS)
        by_rank = [[*first, *own] for (_, first), own in zip(first_calls, later, strict=True)]
        before = _sent()
        self.ask("losses", CHECKED_STEPS)
        return {
            "losses": [statistics.fmean(step) for step in zip(*by_rank, strict=True)],
            "first_call_s": max(seconds for seconds, _ in first_calls),
            "sent_mb": (_sent() - before) / 1e6 / CHECKED_STEPS / len(self.workers),
            "held_mb": self.ask("held_megabytes"),
            "peak_mb": self.ask("peak_megabytes", 3),
        }


def compare(workload: str, options: argparse.Namespace, scratch: Path) -> dict[str, Row]:
    rows, teams = {}, {}
    with ExitStack() as stack:
        for loop in options.loops:
            store = str(scratch / f"{workload}-{loop}")
            cache = Path(f"{store}-cache") if options.cold else (options.cache or scratch).resolve()
            job = RankJob(WORKLOADS[workload], loop, cache, size=options.ranks, store=store)
            job = replace(job, link=options.link)
            teams[loop] = Team(job, stack)
            rows[loop] = teams[loop].measure()
        steps = math.ceil(SECONDS_A_TURN / teams[options.loops[0]].ask("turn", 5))
        for loop, seconds in take_turns(teams, steps, options.rounds, rows).items():
            rows[loop]["seconds"] = seconds
    return rows


def table(workload: str, rows: dict[str, Row]) -> list[str]:
    def over(kind: str, own: Row) -> str:
        peers = [row["seconds"] for loop, row in rows.items() if loop.startswith(kind)]
        if not peers:
            return ""
        low, middle, high = ratios(min(peers, key=statistics.median), own["seconds"])
        return f"{middle:.2f} ({low:.2f} to {high:.2f})"

    reference = next(iter(rows.values()))["losses"]
    lines = []
    for loop, row in rows.items():
        row["same_loss"] = same_loss(row["losses"], reference, TOLERANCE[None])
        cells = [workload, loop, f"{statistics.median(row['seconds']) * 1e3:.2f}"]
        cells += [over("ddp", row), over("fsdp2", row)]
        cells += [f"{row[key]:.2f}" for key in ("sent_mb", "held_mb")]
        cells += [f"{row[key]:.0f}" for key in ("peak_mb", "first_call_s")]
        lines.append(f"| {' | '.join(cells)} | {'same' if row['same_loss'] else 'DIFFERS'} |")
    return lines


def _sent() -> int:
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", default=["small", "deep", "gpt", "wide"], help=", ".join(WORKLOADS))
    add(
        "--loops",
        nargs="+",
        choices=LOOPS | OTHER_LOOPS,
        default=list(LOOPS),
        help="reference first",
    )
    add("--link", type=float, help="MB a second of a slower link")
    add("--ranks", type=int, default=2)
    add("--rounds", type=int, default=11)
    add("--cache", type=Path, help="keep compiled code here")
    add("--cold", action="store_true", help="give each loop an empty cache of its own")
    options = parser.parse_args()
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    preload("benchmarks.rank_loops")
    print(f"| {' | '.join(COLUMNS)} |\n{'| --- ' * len(COLUMNS)}|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for workload in options.workloads:
            rows = compare(workload, options, Path(scratch))
            print(*table(workload, rows), sep="\n", flush=True)
            if wrong := [k for k, row in rows.items() if not row["same_loss"] and "alone" not in k]:
                raise SystemExit(f"These do not reach the first loop's loss: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
