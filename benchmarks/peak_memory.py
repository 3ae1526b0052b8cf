"""Peak memory on one device, beside eager torch: `python -m benchmarks.peak_memory [mlp ...]`.

Each contender trains with AdamW in a fresh process, on Linux. Its peak is the most resident memory
during two steps after the first, less what stays resident once all is deleted. So it has the model,
the optimizer's state, the batch, gradients and activations, and for fstep the arena and the
module's own weights too. It leaves out Python, the libraries and the compiler. "Process" has those,
and the first call with its check against eager code.
"""

import argparse
import ctypes
import gc
import json
import os
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fstep

MOST_OFF_PLAN, MOST_OFF_LOSS = 0.1, 1e-3


class Blocks(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(10)
        )

    def forward(self, x):
        for block in self.blocks:
            x = x + checkpoint(block, x, use_reentrant=False)
        return x


def blocks(shrink: int):
    return Blocks(), lambda model, x: model(x).square().mean(), torch.randn(20_000 // shrink, 128)


def llama(shrink: int, *, layers=6, vocabulary=2000, rows=16, checkpointed=False):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=vocabulary, num_hidden_layers=layers, use_cache=False, **sizes)
    model, tokens = LlamaForCausalLM(config), torch.randint(vocabulary, (rows, 512 // shrink))
    if checkpointed:
        with warnings.catch_warnings(action="ignore"):  # It is being renamed.
            model.gradient_checkpointing_enable()
    return model, lambda model, x: model(input_ids=x, labels=x).loss, tokens


class Case(NamedTuple):
    """`target` is the most that fstep's peak may be, over eager torch's."""

    make: Callable
    target: float | None = None
    budget: float | None = None


CASES = {
    "mlp": Case(blocks, target=1.2),
    "llama": Case(partial(llama, checkpointed=True), target=1.2),
    "budget": Case(llama, budget=600e6),
    "vocabulary": Case(partial(llama, layers=2, vocabulary=32_000, rows=8)),
}


def eager_steps(model, loss_fn, batch, case: Case, facts: dict):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    while True:
        (loss := loss_fn(model, batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def fstep_steps(model, loss_fn, batch, case: Case, facts: dict):
    step = fstep.make_step(model, loss_fn, fstep.adamw(1e-4))
    step = fstep.compile(step, donate=True, fullgraph=True, memory_budget=case.budget)
    state = step.init()
    facts["module"] = sum(p.nbytes for p in model.parameters())
    while True:
        state, metrics = step(state, batch)
        facts["planned"] = step.report().rows[0].peak
        yield float(metrics["loss"])


CONTENDERS = {"eager": eager_steps, "fstep": fstep_steps}


def resident(field: str) -> int:
    """VmRSS or VmHWM, in bytes."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


def settle() -> None:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def measure(name: str, contender: str, shrink: int) -> dict:
    torch.manual_seed(0)
    case, facts = CASES[name], {}
    steps = CONTENDERS[contender](*case.make(shrink), case, facts)
    next(steps)
    settle()
    first = resident("VmHWM")
    Path("/proc/self/clear_refs").write_text("5")  # The high-water mark starts again.
    next(steps)
    facts["loss"] = next(steps)
    highest = resident("VmHWM")
    del steps
    settle()
    return facts | {"peak": highest - resident("VmRSS"), "process": max(first, highest)}


def in_a_process(name: str, contender: str, shrink: int) -> dict:
    command = [sys.executable, "-m", __spec__.name, name, "--as", contender, f"--shrink={shrink}"]
    # glibc then hands each freed tensor back. Or it would add its own slack to eager torch's peak.
    settings = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    return json.loads(subprocess.check_output(command, env=settings, text=True).splitlines()[-1])


def misses(case: Case, eager: dict, ours: dict) -> list[str]:
    own = ours["peak"] - ours["module"]  # Neither the plan nor the budget has the module's copy.
    checks = {
        "the target": ours["peak"] <= (case.target or 1) * eager["peak"],
        "the plan": abs(ours["planned"] / own - 1) <= MOST_OFF_PLAN,
        "the budget": case.budget is None or ours["planned"] <= case.budget,
        "the loss": abs(ours["loss"] / eager["loss"] - 1) <= MOST_OFF_LOSS,
    }
    return [what for what, holds in checks.items() if not holds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--shrink", type=int, default=1, help="divide the batches, to rehearse")
    parser.add_argument("--as", dest="contender", choices=CONTENDERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no case called {', '.join(unknown)}; there are {', '.join(CASES)}")
    if options.contender:
        print(json.dumps(measure(options.cases[0], options.contender, options.shrink)))
        return
    print(
        "| Case | Eager torch, MB | fstep, MB | Ratio | Without the module, MB | Planned, MB "
        "| Process, MB: eager, fstep |\n" + "| --- " * 7 + "|"
    )
    missed = []
    for name in options.cases:
        eager, ours = (in_a_process(name, each, options.shrink) for each in CONTENDERS)
        cells = [name, *(f"{x['peak'] / 1e6:.0f}" for x in (eager, ours))]
        cells += [f"{ours['peak'] / eager['peak']:.2f}"]
        cells += [f"{size / 1e6:.0f}" for size in (ours["peak"] - ours["module"], ours["planned"])]
        cells += [", ".join(f"{x['process'] / 1e6:.0f}" for x in (eager, ours))]
        print(f"| {' | '.join(cells)} |", flush=True)
        missed += [f"{name} misses {what}" for what in misses(CASES[name], eager, ours)]
    if missed and options.shrink == 1:
        raise SystemExit(f"{'; '.join(missed)}.")


if __name__ == "__main__":
    main()
