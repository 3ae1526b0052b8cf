"""Several tasks on one trunk, as one loss function."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

from fstep.core import FrozenDict, Mean, Selector, Sum, TrainState, describe, listing, selected
from fstep.core.numerics import scalar
from fstep.distributed.world import world
from fstep.step.grad.empty_batches import dummy_batch, keeping_buffers, with_zero_weight
from fstep.step.grad.losses import LossFunction, LossOutput, read_result, takes_state
from fstep.step.model.batches import CountExamples, count_examples, split_batch
from fstep.step.model.binding import Weights


@dataclass(frozen=True, eq=False)
class Task:
    """One of the tasks that `Tasks` trains together.

    Attributes:
        loss_fn: As for `make_step`. It gets the whole model, and this task's batch.
        weight: The factor of its mean loss.
        head: Selects the weights that no other task uses. Under a mesh, only `ranks` hold them.
        ranks: Under a mesh, those that train it. By default all do.
        examples: `batch -> int`, where the length of its first tensor is not its size.

    Raises:
        ValueError: The weight is negative, or `ranks` is not a list of ranks.
    """

    loss_fn: LossFunction
    _: KW_ONLY
    weight: float = 1.0
    head: Selector = ()
    ranks: Iterable[int] | None = None
    examples: CountExamples | None = None

    def __post_init__(self) -> None:
        vars(self)["_takes_state"] = takes_state(self.loss_fn)
        if not (isinstance(self.weight, Real) and 0 <= self.weight < math.inf):
            raise ValueError(f"A task's weight is a finite number, 0 or more, not {self.weight!r}.")
        if self.ranks is not None:
            ranks = list(self.ranks) if isinstance(self.ranks, Iterable) else []
            if not ranks or not all(type(rank) is int and rank >= 0 for rank in ranks):
                raise ValueError(f"A task's ranks are a list of one or more, not {self.ranks!r}.")
            vars(self)["ranks"] = tuple(sorted(set(ranks)))


class Tasks:
    """A loss function for batches `{task: batch}`: the weighted sum of the tasks' mean losses.

    Each task reports `loss/<task>`, which is weighted, and `<task>/loss`, `<task>/examples` and
    `<task>/<name>` for its other metrics. In one process, a batch may leave tasks out. Under a
    mesh, a rank's batch has its own tasks, and all get the metrics of all.

    Args:
        **tasks: Each `Task`, under its name.

    Raises:
        ValueError: There is no task, or a name would clash with a metric's.
        TypeError: An argument is not a `Task`.

    >>> import fstep, torch
    >>> model = {"trunk": torch.tensor(1.0), "a": torch.tensor(2.0), "b": torch.tensor(3.0)}
    >>> tasks = Tasks(
    ...     a=Task(lambda m, x: (m["trunk"] * m["a"] * x).mean(), head="a"),
    ...     b=Task(lambda m, x: (m["trunk"] * m["b"] * x).mean(), head="b", weight=0.5),
    ... )
    >>> step = fstep.make_step(model, tasks, fstep.sgd(1.0))
    >>> state, metrics = step(step.init(), {"a": torch.ones(8), "b": torch.ones(2)})
    >>> state.params["trunk"], float(metrics["loss"]), float(metrics["b/loss"])
    (tensor(-2.5000), 3.5, 3.0)
    """

    def __init__(self, **tasks: Task) -> None:
        if not tasks:
            raise ValueError("Tasks takes one or more, as in Tasks(digits=fstep.Task(loss_fn)).")
        for name, task in tasks.items():
            if not isinstance(task, Task):
                raise TypeError(f"{name} must be a fstep.Task(loss_fn), not {describe(task)}.")
            if name in ("loss", "skipped") or "/" in name:
                raise ValueError(f"A task cannot be named {name!r}: its metrics would be mistaken.")
        self._tasks = tasks
        self._rank: int | None = None

    def __getitem__(self, name: str) -> Task:
        return self._tasks[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tasks)

    @property
    def local(self) -> list[str]:
        """The names of the tasks that this rank trains. In one process, all."""
        return self._of(world().rank if world().size > 1 else None)

    def __call__(self, model: Any, batch: Any, *, state: TrainState) -> tuple[Any, dict[str, Any]]:
        """Run each task that the batch has. The step calls this as its loss function.

        Args:
            model: The model, with the state's weights.
            batch: A dict with a batch for each of some tasks.
            state: The state of the run.

        Returns:
            The weighted losses, and the tasks' other metrics.

        Raises:
            TypeError: The batch is not a dict by task.
            ValueError: It has a task that this rank does not train.
        """
        losses: dict[str, Mean] = {}
        metrics: dict[str, Any] = {}
        for name, part in self._parts(batch).items():
            output = self._report(name, model, part, state)
            for key, term in output.terms.items():
                mean, weight = output.weighted(term), self[name].weight
                losses[name + key.removeprefix("loss")] = Mean(mean.total * weight, mean.count)
            of_task = {k: output.weighted(m) for k, m in (output.terms | output.aux).items()}  # type: ignore[operator]
            metrics |= {f"{name}/{key}": metric for key, metric in of_task.items()}
            metrics[f"{name}/examples"] = Sum(output.examples)
        return losses, metrics

    def __repr__(self) -> str:
        shown = (f"{k}=Task(weight={t.weight}, ranks={t.ranks})" for k, t in self._tasks.items())
        return f"Tasks({', '.join(shown)})"

    def examples(self, batch: Any) -> int:
        """Count the examples of a batch.

        Args:
            batch: A dict with a batch for each of some tasks.

        Returns:
            Their number over all tasks.
        """
        return sum(self._size(name, part) for name, part in self._parts(batch).items())

    def split(self, batch: Any, count: int) -> list[dict[str, Any]]:
        """Split a batch into microbatches.

        Args:
            batch: A dict with a batch for each of some tasks.
            count: The most microbatches to make.

        Returns:
            The microbatches, each with a part of every task that has one left.
        """
        pieces = {
            name: split_batch(part, count, None, self[name].examples)[0]
            for name, part in self._parts(batch).items()
        }
        return [
            {name: parts[index] for name, parts in pieces.items() if index < len(parts)}
            for index in range(max(map(len, pieces.values())))
        ]

    def on_rank(self, rank: int) -> "Tasks":
        """Narrow the tasks to those of one rank of a mesh.

        Args:
            rank: The rank.

        Returns:
            The loss function of that rank.
        """
        tasks = Tasks(**self._tasks)
        tasks._rank = rank
        return tasks

    def groups(self, size: int) -> list[tuple[int, ...]]:
        """Find the sets of ranks that have the same tasks.

        Args:
            size: The number of ranks.

        Returns:
            The ranks of each set.

        Raises:
            ValueError: A rank has no task, or two tasks share only some of their ranks.
        """
        groups = list(dict.fromkeys(self._ranks(name, size) for name in self))
        if sorted(itertools.chain(*groups)) != list(range(size)):
            given = listing(f"{name} on {list(self._ranks(name, size))}" for name in self)
            raise ValueError(
                f"Each of the {size} ranks needs a task, and two tasks have the same ranks or none "
                f"in common. These are: {given}."
            )
        return groups

    def owners(self, weights: Weights, size: int) -> dict[str, tuple[int, ...]]:
        """Find the weights that only some ranks use.

        Args:
            weights: The model's parameters and buffers.
            size: The number of ranks.

        Returns:
            The ranks that use each such weight, by its name.

        Raises:
            ValueError: A weight is in the heads of tasks on different ranks.
        """
        named = {**weights.params, **weights.frozen, **weights.buffers}
        candidates = FrozenDict(named, weights.params.aliases | weights.buffers.aliases)  # type: ignore[operator]
        owners: dict[str, tuple[int, ...]] = {}
        for task, ranks in ((task, self._ranks(task, size)) for task in self):
            for name in selected(self[task].head, candidates, f"The head of {task}"):
                if owners.setdefault(name, ranks) != ranks:
                    raise ValueError(f"{name} is in the heads of tasks on different ranks.")
        return {name: ranks for name, ranks in owners.items() if len(ranks) < size}

    def _report(self, name: str, model: Any, batch: Any, state: TrainState) -> LossOutput:
        task, size = self[name], self._size(name, batch)
        keywords = {"state": state} if vars(task)["_takes_state"] else {}
        with keeping_buffers(model) if size == 0 else nullcontext():
            result = task.loss_fn(model, dummy_batch(batch) if size == 0 else batch, **keywords)
        output, carry = read_result(result, scalar(size, state.applied.device), needs_loss=False)
        if carry:
            raise ValueError(f"The task {name} returns a carry, but tasks can have none.")
        return with_zero_weight(output) if size == 0 else output

    def _parts(self, batch: Any) -> dict[str, Any]:
        if not isinstance(batch, Mapping) or not set(batch) <= set(self):
            found = f"keys {listing(map(repr, batch))}" if isinstance(batch, Mapping) else None
            raise TypeError(
                f"A batch of Tasks is a dict by task, with some of {listing(map(repr, self))}, "
                f"but this one has {found or describe(batch)}."
            )
        local = self._of(self._rank)
        if not batch or not set(batch) <= set(local):  # Their data would be dropped in silence.
            raise ValueError(
                f"This rank trains {listing(local)}, but its batch has {listing(batch)}. Give it "
                "the tasks in `tasks.local`, and each task's StepLoader the task's `ranks`."
            )
        return {name: batch[name] for name in local if name in batch}

    def _size(self, name: str, batch: Any) -> int:
        return (self[name].examples or count_examples)(batch)

    def _of(self, rank: int | None) -> list[str]:
        return [k for k, t in self._tasks.items() if None in (rank, t.ranks) or rank in t.ranks]  # type: ignore[operator]

    def _ranks(self, name: str, size: int) -> tuple[int, ...]:
        return tuple(self[name].ranks or range(size)) if size > 1 else (0,)
