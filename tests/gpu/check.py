"""Check fstep on a real GPU: `python -m tests.gpu.check [steps demo ...]`.

The parts run with this Python and no network, the most telling first. After each, the outcome so
far is in `result.json`, beside each part's log.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import psutil
import torch

from tests.gpu import mock

LOOPS = ["fused", "compiled", "cuda-graphs", "fstep-donated", "fstep-cuda-graphs"]


def tests(*names):
    workers = max(1, min(8, psutil.cpu_count() // 2))
    options = ["-q", "-n", str(workers), "--dist", "worksteal", "--junitxml", "{out}/{part}.xml"]
    return ["pytest", *options, *(f"tests/gpu/test_{name}.py" for name in names)]


def benchmark(workloads, precision, loops):
    options = ["--device", "cuda", "--precision", precision, "--rounds", "5", "--loops", *loops]
    places = ["--out", "{out}/{part}", "--cache", "{scratch}/cache", "--compile-limit", "{limit}"]
    return ["benchmarks.speed", *workloads, *options, *places, *["--any-loss"] * mock.IS_LOADED]


PARTS = {
    "steps": tests("kernels", "steps", "mesh", "loop"),
    "demo": ["fstep.demo"],
    "gpt": benchmark(["gpt"], "bf16", [*LOOPS, "fstep-eager"]),
    "mlps": benchmark(["small", "deep"], "fp32", LOOPS),
    "zoo": tests("zoo"),
    "gpt2": benchmark(["gpt2-124m"], "bf16", LOOPS),
    "resnet": benchmark(["resnet-50-b64"], "bf16", ["channels-last", *LOOPS[2:]]),
}


def run(part, out, scratch, limit):
    """The part's outcome. One that runs out of time keeps what it has written."""
    places = {"out": out, "part": part, "scratch": scratch, "limit": limit}
    command = [sys.executable, "-m", *(word.format(**places) for word in PARTS[part])]
    start, log = time.monotonic(), out / f"{part}.log"
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
        try:
            status = "failed" if process.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            status = "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    outcome = {"status": status, "seconds": round(time.monotonic() - start)}
    if (report := out / f"{part}.xml").exists():
        cases = ElementTree.parse(report).iter("testcase")
        faults = (
            (case, fault) for case in cases for fault in case if fault.tag in ("failure", "error")
        )
        outcome["failures"] = {case.get("name"): fault.get("message") for case, fault in faults}
    if (report := out / part / "speed.json").exists():
        outcome["benchmark"] = json.loads(report.read_text())
    return outcome | {"end of the log": log.read_text().splitlines()[-15:]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    add("--out", type=Path, default=Path("runs/gpu-check"))
    add("--limit", type=float, default=480, help="seconds for each part")
    add("--wheels", type=Path, help="a folder of wheels that this Python lacks, such as optree's")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part called {', '.join(unknown)}; there are {', '.join(PARTS)}")
    if not torch.cuda.is_available():
        sys.exit("This Python's torch sees no GPU. To rehearse, use `make gpu-check-on-mock`.")

    options.out.mkdir(parents=True, exist_ok=True)
    result = {"device": torch.cuda.get_device_name(), "is_mock": mock.IS_LOADED}
    result |= {"torch": str(torch.__version__), "python": sys.version.split()[0], "parts": {}}
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path.cwd(), f"{scratch}/packages", os.environ.get("PYTHONPATH", "")]
        os.environ |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "HF_HUB_OFFLINE": "1"}
        if options.wheels:
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
            subprocess.check_call([*pip, "--target", paths[1], *options.wheels.glob("*.whl")])
        for part in options.parts:
            (options.out / f"{part}.xml").unlink(missing_ok=True)
            (options.out / part / "speed.json").unlink(missing_ok=True)
            result["parts"][part] = outcome = run(part, options.out, scratch, options.limit)
            (options.out / "result.json").write_text(json.dumps(result, indent=1) + "\n")
            print(*outcome["end of the log"], sep="\n")
            print(f"{part}: {outcome['status']} after {outcome['seconds']} s\n", flush=True)
    if any(outcome["status"] != "passed" for outcome in result["parts"].values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
