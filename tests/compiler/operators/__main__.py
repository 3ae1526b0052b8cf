"""Compare compiled steps with autograd, and append each case's outcome to a file of JSON lines.

A second run with the same file goes on where the first has stopped.
"""

import argparse
import collections
import itertools
import json
import multiprocessing
import random
import re
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch

import fstep
from fstep.compiler.backends.cpu.backend import ReplayBackend
from fstep.compiler.passes.nodes import is_symbolic, tensors_of
from tests import heap
from tests.compiler.operators.cases import differences, with_autograd
from tests.compiler.operators.chains import chains
from tests.support import interpret

FAULTS = ("wrong", "crashed")
NODES_IN_A_GRAPH = 700
START_METHOD = "fork" if sys.platform == "linux" else "spawn"  # A fork has done the imports.


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--samples", type=int, help="for each operator and module; all by default")
    parser.add_argument("--entries", type=int, help="a seeded choice of operators and modules")
    parser.add_argument("--chains", type=int, default=1000)
    parser.add_argument("--only", default="", help="a pattern for the operators' names")
    parser.add_argument("--dtype", default="float32")
    return parser.parse_args()


def all_cases(options):
    """The first case of every operator comes before the second of any."""
    from tests.compiler.operators.samples import ENTRIES, awkward, cases_of

    names = list(filter(re.compile(options.only).search, ENTRIES))
    if options.entries is not None:
        names = random.Random(0).sample(names, options.entries)
    entries = [cases_of(name, getattr(torch, options.dtype))[: options.samples] for name in names]
    rows = [[case for case in row if case] for row in itertools.zip_longest(*entries)]
    samples = [case for row in rows for case in [*row, *map(awkward, row)]]
    return samples + chains(options.chains)


class Results:
    """The file of outcomes. A case is noted as it begins too, which tells of a crash."""

    def __init__(self, path):
        self.path = path

    def read(self):
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        return {name: (outcome, detail) for name, outcome, detail in map(json.loads, lines)}

    def note(self, cases, outcome, detail=""):
        with self.path.open("a") as file:
            file.writelines(json.dumps([case.name, outcome, detail]) + "\n" for case in cases)


def compare(cases, results):
    """One graph of all the cases, or of each half if that cannot be made."""
    results.note(cases, "begun" if cases[1:] else "crashed")
    try:
        messages, backend = differences(cases)
    except Exception as error:
        if not cases[1:]:
            return results.note(cases, *outcome_of(error))
        compare(cases[: len(cases) // 2], results)
        return compare(cases[len(cases) // 2 :], results)
    for case, message in zip(cases, messages, strict=True):
        results.note([case], "wrong" if message else "right", message or backend)
    return None


def outcome_of(error):
    outcome = "falls back" if isinstance(error, fstep.CompileError) else "wrong"
    return outcome, f"{type(error).__name__}: {error}"[:400]


def traced_nodes(case, results):
    """The nodes of the case's own graph, which is quick to make, or `None` if it has none."""
    nodes = []

    def keep(backend, module, context):
        nodes.extend(module.graph.nodes)
        return interpret(backend, module, context)

    results.note([case], "crashed")
    try:
        with_autograd([case])
    except Exception as error:
        return results.note([case], "fails eagerly", outcome_of(error)[1])
    try:
        with mock.patch.object(ReplayBackend, "compile", keep):
            differences([case])
    except Exception as error:
        return results.note([case], *outcome_of(error))
    results.note([case], "traced")
    return nodes


def work(options):
    warnings.simplefilter("ignore")
    results = Results(options.results)
    outcomes = {name: outcome for name, (outcome, _) in results.read().items()}
    groups, sizes = collections.defaultdict(list), collections.Counter()
    cases = all_cases(options)
    heap.freeze()
    for case in cases:
        if outcomes.get(case.name) == "begun":
            compare([case], results)
        elif outcomes.get(case.name, "traced") == "traced" and (
            nodes := traced_nodes(case, results)
        ):
            # Either might take the whole graph from the default back end.
            is_complex = any(x.is_complex() for node in nodes for x in tensors_of(node))
            kind = any(map(is_symbolic, nodes)), is_complex
            groups[kind].append(case)
            sizes[kind] += sum(node.op == "call_function" for node in nodes) - 5
            if sizes[kind] > NODES_IN_A_GRAPH:
                compare(groups.pop(kind), results)
                del sizes[kind]
    for group in groups.values():
        compare(group, results)


def main():
    options = parse()
    results, before = Results(options.results), None
    while (outcomes := results.read()) != before:  # Again after a crash, if that has got further.
        before = outcomes
        worker = multiprocessing.get_context(START_METHOD).Process(target=work, args=[options])
        worker.start()
        worker.join()
        if worker.exitcode == 0:
            break
    outcomes = results.read()
    for name, (outcome, detail) in outcomes.items():
        if outcome != "right":
            print(f"{name} {outcome}: {detail}")
    counts = collections.Counter(outcome for outcome, _ in outcomes.values())
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    return worker.exitcode != 0 or any(counts[fault] for fault in FAULTS)


if __name__ == "__main__":
    from tests.compiler.operators.__main__ import main  # A spawned process imports it by name.

    sys.exit(main())
