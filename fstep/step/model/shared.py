"""Lending frozen weights, which are too large to copy, to code that may write into them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from fstep.core.internals import write_count
from fstep.core.sparse import is_sparse
from fstep.core.tracing import current_tracer

_MOST_COPIED = 2**25  # Entries.
_DATA: Any = Tensor.data


class SharedParameter(nn.Parameter):
    """A parameter in another tensor's memory, which is copied before `.data` or an in-place method
    can write there. It runs no code of its own for any other operation.

    Attributes:
        aliases: What `.data` has given. Each counts its own writes.
        copy: The values from before any write.
    """

    aliases: tuple[Tensor, ...] = ()
    copy: Tensor | None = None

    def before_write(self) -> None:
        """Move to the copy, and leave the other tensor alone."""
        if self.copy is None:
            self.copy = self.detach().clone()
            _DATA.__set__(self, self.copy)

    @property
    def data(self) -> Tensor:
        self.before_write()
        self.aliases += (alias := _DATA.__get__(self),)
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        self.before_write()
        _DATA.__set__(self, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.detach(), self.requires_grad).__reduce_ex__(protocol)


class _RestoredParameter(SharedParameter):
    """One that stays where it is, and has its copy put back later. So the views that autograd has
    saved see a write, as they do in a torch loop."""

    def before_write(self) -> None:
        if self.copy is None:
            self.copy = self.detach().clone()


def _copying_first(name: str) -> Callable[..., Any]:
    def method(self: SharedParameter, *args: Any, **kwargs: Any) -> Any:
        self.before_write()
        return getattr(Tensor, name)(self, *args, **kwargs)

    return method


_OPERATORS = ("setitem", "iadd", "isub", "imul", "itruediv", "ipow")
_METHODS = {name for name in dir(Tensor) if name[0] != "_" and name[-1] == "_"} - {"requires_grad_"}
for _name in (*_METHODS, *(f"__{operator}__" for operator in _OPERATORS)):
    setattr(SharedParameter, _name, _copying_first(_name))


def shared(tensor: Tensor, kind: type[SharedParameter] = SharedParameter) -> Tensor:
    """A stand-in for a frozen weight. A sparse one, or one of a subclass, is left as it is."""
    is_plain = type(tensor) is Tensor and not is_sparse(tensor)
    return kind(tensor, requires_grad=False) if is_plain else tensor.detach()


@contextmanager
def lent(
    frozen: Mapping[str, Tensor], *, is_first: bool
) -> Iterator[tuple[dict[str, Tensor], dict[str, Tensor]]]:
    """Gives stand-ins for a step's frozen weights, and a dict that afterwards holds the new value
    of each that was written in place through `.data`. The weights themselves end as they began.

    Args:
        is_first: Whether the model has not run before. A write through a view shows only once it
            is done, so the weights are then copied beforehand, unless they are large.

    Raises:
        ValueError: One was written in another way.
    """
    tracer, written = current_tracer(), dict[str, Tensor]()
    # Compiling drops the copies that nothing writes into.
    loans = {k: p.clone() if tracer else shared(p, _RestoredParameter) for k, p in frozen.items()}
    if is_first and sum(p.numel() for p in frozen.values()) <= _MOST_COPIED:
        for loan in loans.values():
            if isinstance(loan, SharedParameter):
                loan.before_write()
    counts = {name: write_count(loan) for name, loan in loans.items()}
    try:
        yield loans, written
    finally:
        refused = [name for name, loan in loans.items() if write_count(loan) != counts[name]]
        for name, loan in loans.items():
            if isinstance(loan, SharedParameter) and loan.copy is not None:
                refused += [name] if loan.data_ptr() != frozen[name].data_ptr() else []
                if name in refused or any(map(write_count, loan.aliases)):
                    written[name] = loan.detach().clone()
                    frozen[name].data.copy_(loan.copy)
    if refused:
        raise refusal(refused[0])
    if tracer is not None and loans:
        written |= tracer.written_among({k: p for k, p in loans.items() if not is_sparse(p)})


def refusal(name: str) -> ValueError:
    return ValueError(
        f"The model wrote into {name}, which has requires_grad=False and is therefore shared with "
        "the module. To let the forward pass change it, leave requires_grad on and select it with "
        "make_step(freeze=...)."
    )
