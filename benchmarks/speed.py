"""Time fstep beside its peers: `python -m benchmarks.speed [small deep ...]`.

Results are written after each workload, and join those that are in --out already.
"""

import argparse
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from benchmarks import report
from benchmarks.comparison import Plan, compare
from benchmarks.contenders import BASELINES, CONTENDERS, applies, cache_name
from benchmarks.worker import Job, Worker, WorkerFailed, preload
from benchmarks.workloads import FOR_A_GPU, FROM_TRANSFORMERS, WORKLOADS


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", help=", ".join(WORKLOADS))
    add("--loops", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="and `fused`")
    add("--rounds", type=int, default=11)
    add("--device", default="cpu")
    add("--precision", choices=["fp32", "bf16"], default="fp32")
    add("--out", type=Path, default=Path("runs/benchmark"))
    add("--compile-limit", type=float, default=240, help="seconds until a loop is given up")
    add("--cache", type=Path, help="keep compiled code here, and take no compile times")
    add("--any-loss", action="store_true", help="do not fail if the losses differ, as on a mock")
    add("--cold", action="store_true", help="with --cache: fill it anew, and take compile times")
    options = parser.parse_args()
    fitting = [name for name in WORKLOADS if options.device != "cpu" or name not in FOR_A_GPU]
    options.workloads = options.workloads or fitting
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload called {', '.join(unknown)}; there are {', '.join(WORKLOADS)}")
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    options.precision = None if options.precision == "fp32" else options.precision
    return options


def prime(loops: list[str], scratch: Path, device: str, limit: float) -> None:
    """torch precompiles its C++ headers once for a machine. No loop's cold time shall have that."""
    for loop in {"compiled", "fstep-donated"} & set(loops):
        job = Job(WORKLOADS["small"], loop, scratch / "primer", device)
        with suppress(WorkerFailed), Worker(job, limit) as worker:
            worker.ask("first_pass")


def main() -> None:
    options = parse()
    common = report.setting(options.device, options.precision)
    results, measured = report.earlier(options.out, common), {}
    loops = [loop for loop in CONTENDERS if loop in (BASELINES[0], *options.loops)]
    plan = Plan(options.rounds, options.compile_limit, options.cold or options.cache is None)
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    needs_transformers = set(options.workloads) & set(FROM_TRANSFORMERS)
    preload(*["transformers.modeling_utils"] if needs_transformers else [])
    with tempfile.TemporaryDirectory() as scratch:
        cache = (options.cache or Path(scratch)).resolve()
        if plan.cold:
            prime(loops, Path(scratch), options.device, plan.limit)
        for name in options.workloads:
            print(name, file=sys.stderr, flush=True)
            folders = {loop: cache / name / cache_name(loop, name) for loop in loops}
            jobs = {
                loop: Job(WORKLOADS[name], loop, folder, options.device, options.precision)
                for loop, folder in folders.items()
                if applies(loop, name, options.device)
            }
            measured[name] = compare(jobs, plan)
            results[name] = results.get(name, {}) | measured[name]
            report.write(options.out, common, results)
            print(report.table({name: measured[name]}), end="\n\n", flush=True)
    rows = {f"{loop} on {k}": row for k, own in measured.items() for loop, row in own.items()}
    wrong = [label for label, row in rows.items() if row.get("same_loss") is False]
    if wrong and not options.any_loss:
        raise SystemExit(f"These do not reach the fused loop's loss: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
