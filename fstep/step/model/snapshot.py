"""A module's own attributes and tables, saved so that a step can put them back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from fstep.core.internals import submodule_table, tensor_tables


class ModuleSnapshot:
    """Shallow copies of what one module holds.

    Attributes:
        attributes: Its `__dict__`.
        params: Its own parameters. Likewise `buffers` and `children`.
    """

    def __init__(self, module: nn.Module) -> None:
        self._tables = vars(module), *tensor_tables(module), submodule_table(module)
        self._copies = [dict(table.items()) for table in self._tables]
        self.attributes, self.params, self.buffers, self.children = self._copies

    def outline(self) -> Any:
        """Equal for two snapshots if no tensor and no child has come or gone between them."""
        return (
            self.children,
            [key for key, p in self.params.items() if p is not None],
            len(self.buffers),
        )

    def restore(self) -> dict[str, Any]:
        """Put it all back. Returns what was new, by name."""
        attributes, params, buffers, children = self._tables
        new = {k: x for k, x in attributes.items() if self.attributes.get(k) is not x}
        new |= {k: x for k, x in buffers.items() if self.buffers.get(k) is None and x is not None}
        new |= {k: x for k, x in params.items() if k not in self.params}
        new |= {k: x for k, x in children.items() if k not in self.children}
        new.pop("training", None)
        for table, copy in zip(self._tables, self._copies, strict=True):
            if isinstance(table, dict):
                table.clear()
                table.update(copy)
            elif table is not children:  # A scripted module's tables have fixed keys.
                for key, value in copy.items():
                    table[key] = value
        return new


@contextmanager
def lists_of_names_restored(model: nn.Module) -> Iterator[None]:
    """A context whose changes to a model's lists and sets of strings are undone.

    They are flags too: peft notes in one which adapters it has merged into the weights.
    """
    values = (value for module in model.modules() for value in vars(module).values())
    saved = [(x, list(x)) for x in values if type(x) in (list, set) and _has_only_names(x)]
    try:
        yield
    finally:
        for container, items in saved:
            if _has_only_names(container):
                container.clear()
                container.extend(items) if type(container) is list else container.update(items)


def _has_only_names(container: Any) -> bool:
    return all(type(item) is str for item in container)
