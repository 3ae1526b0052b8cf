"""Results as JSON, a Markdown table and a plot."""

import json
import os
import platform
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks.comparison import Row
from benchmarks.contenders import CONTENDERS

Results = dict[str, dict[str, Row]]

COLUMNS = "workload", "loop", "ms a step", "speed-up (quartiles)", "over", "fstep's lead"
COLUMNS += "peak, MB", "cold, s", "warm, s", "pays after, steps (warm)", "loss"


def setting(device: str, precision: str | None) -> dict[str, Any]:
    """What results must have in common to share a table."""
    return {
        "device": torch.cuda.get_device_name(device) if device.startswith("cuda") else device,
        "precision": (precision or "fp32") + (" and TF32" if device.startswith("cuda") else ""),
        "threads": torch.get_num_threads(),
        "cpus": f"{os.cpu_count()} {platform.machine()}",
        "torch": str(torch.__version__),
    }


def earlier(folder: Path, common: dict[str, Any]) -> Results:
    """The results that are in `folder` already, for new ones to join."""
    if not (path := folder / "speed.json").exists():
        return {}
    saved = json.loads(path.read_text())
    if saved["setting"] != common:
        raise SystemExit(f"{path} was measured with {saved['setting']}. Give another --out.")
    return saved["workloads"]


def write(folder: Path, common: dict[str, Any], results: Results) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    peers = {"jax", "optax", "torchopt", "lightning-fabric", "transformers", "torch-geometric"}
    versions = {d.name: d.version for d in metadata.distributions() if d.name in peers}
    saved = {"setting": common, "versions": versions, "workloads": results}
    (folder / "speed.json").write_text(json.dumps(saved, indent=1) + "\n")
    heading = ", ".join(f"{key}: {value}" for key, value in common.items())
    (folder / "speed.md").write_text(f"{heading}\n\n{table(results)}\n")
    try:
        plot(results, folder / "speed.png")
    except ImportError:
        print("There is no plot, since matplotlib is not installed.", file=sys.stderr)


def table(results: Results) -> str:
    lines = [
        [name, loop, *_cells(row)] for name, own in results.items() for loop, row in _rows(own)
    ]
    return markdown(COLUMNS, lines)


def markdown(columns: tuple[str, ...], lines: list[list[str]]) -> str:
    lines = [list(columns), ["---"] * len(columns), *lines]
    return "\n".join(f"| {' | '.join(c.replace('|', '/') for c in line)} |" for line in lines)


def spread(quartiles: list[float]) -> str:
    return "{1:.2f} ({0:.2f} to {2:.2f})".format(*quartiles)


def number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    columns = min(len(results), 4)
    lines = -(-len(results) // columns)
    figure = Figure(figsize=(4 * columns, 3.2 * lines), layout="constrained")
    for index, (name, own) in enumerate(results.items(), 1):
        axes = figure.add_subplot(lines, columns, index, title=name)
        timed = [(row["speed_up"][1], loop) for loop, row in own.items() if "speed_up" in row]
        for _, loop in sorted(timed):
            low, median, high = own[loop]["speed_up"]
            colour = "tab:blue" if loop.startswith("fstep") else "silver"
            bars = axes.barh(loop, median, xerr=[[median - low], [high - median]], color=colour)
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.6)
        axes.margins(x=0.15)
    figure.supxlabel("speed-up over the fastest fused torch loop", fontsize=10)
    figure.savefig(path, dpi=110)


def _rows(own: dict[str, Row]) -> list[tuple[str, Row]]:
    return [(loop, own[loop]) for loop in CONTENDERS if loop in own]


def _break_even(cold: int | None, warm: int | None) -> str:
    return "never" if cold is None else f"{cold:,} ({warm:,})"


def _cells(row: Row) -> list[str]:
    outcome = spread(row["speed_up"]) if "speed_up" in row else ""
    loss = f"{row['losses'][-1]:.4f}" if "losses" in row else ""
    return [
        number(row.get("ms"), ".3f"),
        f"failed: {row['failed']}" if "failed" in row else outcome,
        row.get("against", ""),
        number(row.get("fstep_lead", [None] * 3)[1], ".2f"),
        number(row.get("peak_mb"), ".0f"),
        number(row.get("cold_s"), ".1f"),
        number(row.get("warm_s"), ".1f"),
        _break_even(*row["break_even"]) if "break_even" in row else "",
        loss if row.get("same_loss", True) else f"{loss}, DIFFERS",
    ]
