"""Lending frozen weights, which are too large to copy, to code that may write into them."""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fstep.core.internals import is_readable, write_count
from fstep.core.sparse import is_sparse
from fstep.core.tracing import current_tracer
from fstep.core.wrapper_tensors import is_wrapper

_COPIED_AT_FIRST, _COPIED_BY_BIND = 2**25, 2**22  # Entries, of the smallest weights.
_DATA: Any = Tensor.data


class SharedParameter(nn.Parameter):
    """A parameter in another tensor's memory, which is copied before `.data` or an in-place method
    can write there. It runs no code of its own for any other operation.

    Attributes:
        aliases: What `.data` has given. Each counts its own writes.
        copy: The copy, once there is one.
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

    def _plain(self) -> nn.Parameter:
        return nn.Parameter(self.detach(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), copy.deepcopy(self._plain()))

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())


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


class FrozenLender:
    """The lender of frozen weights to the calls of one step.

    A write through a view shows only once it is done, or not at all. So the first call copies the
    smaller weights beforehand, and later calls copy those that it has found written.
    """

    def __init__(self) -> None:
        self._written: set[str] | None = None

    @contextmanager
    def lend(
        self, frozen: Mapping[str, Tensor]
    ) -> Iterator[tuple[dict[str, Tensor], dict[str, Tensor]]]:
        """Gives stand-ins, and a dict that afterwards holds the new value of each that was written
        in place unseen by autograd, as through `.data`. The weights themselves end as they began.

        Raises:
            ValueError: One was written in another way.
        """
        tracer, written = current_tracer(), dict[str, Tensor]()
        # Compiling drops the copies that nothing writes into.
        loans = {
            k: p.clone() if tracer and not is_wrapper(p) else _shared(p, _RestoredParameter)
            for k, p in frozen.items()
        }
        shared = {k: loan for k, loan in loans.items() if isinstance(loan, SharedParameter)}
        copied = _smallest(shared, _COPIED_AT_FIRST) if self._written is None else self._written
        for name in shared.keys() & copied:
            shared[name].before_write()
        counts = list(map(write_count, loans.values()))
        try:
            yield loans, written
        finally:
            refused = [k for k, n in zip(loans, counts, strict=True) if write_count(loans[k]) != n]
            for name, loan in shared.items():
                if (before := loan.copy) is None:
                    continue
                if loan.data_ptr() != frozen[name].data_ptr():
                    refused.append(name)
                if (
                    name in refused
                    or any(map(write_count, loan.aliases))
                    or _differ(frozen[name], before)
                ):
                    written[name] = loan.detach().clone()
                    frozen[name].data.copy_(before)
        if refused:
            raise refusal(refused[0])
        if tracer is not None:
            written |= tracer.written_among(
                {k: p for k, p in loans.items() if not (is_sparse(p) or is_wrapper(p))}
            )
        if tracer is None or written:
            self._written = written.keys() | (self._written or set())


@contextmanager
def lent_to_user(frozen: Mapping[str, Tensor], *, copies: bool) -> Iterator[dict[str, Tensor]]:
    """Gives stand-ins whose changes are dropped. With `copies`, the smaller ones are copies.

    Raises:
        RuntimeError: A write has reached one of the weights all the same.
    """
    own = frozen.keys() if current_tracer() else _smallest(frozen, _COPIED_BY_BIND * copies)
    own = {name for name in own if not is_wrapper(frozen[name])}  # Not all of those can be cloned.
    loans = {k: p.clone() if k in own else _shared(p, SharedParameter) for k, p in frozen.items()}
    counts = list(map(write_count, loans.values()))
    yield loans
    for (name, loan), count in zip(loans.items(), counts, strict=True):
        if write_count(loan) != count and name not in own and getattr(loan, "copy", None) is None:
            raise RuntimeError(
                f"{name} was written inside `bind`, through a view or a function. It is frozen, so "
                "the model's and the state's have changed too. Write into a copy of the model."
            )


def refusal(name: str) -> ValueError:
    return ValueError(
        f"The model wrote into {name}, which has requires_grad=False and is therefore shared with "
        "the module. Write in place through `.data`, as in `weight.data.copy_(new)`, or leave "
        "requires_grad on and select it with make_step(freeze=...)."
    )


def _shared(tensor: Tensor, kind: type[SharedParameter]) -> Tensor:
    """A sparse tensor, or one of a subclass, is left as it is."""
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided
    return tensor.as_subclass(kind) if is_plain else tensor.detach()


def _smallest(tensors: Mapping[str, Tensor], entries: int) -> set[str]:
    """The names of as many of the tensors as have so many entries in all."""
    names = sorted(tensors, key=lambda name: tensors[name].numel())
    totals = itertools.accumulate(tensors[name].numel() for name in names)
    return {name for name, total in zip(names, totals, strict=True) if total <= entries}


def _differ(now: Tensor, before: Tensor) -> bool:
    """As far as can be told with no wait for an accelerator."""
    return is_readable(now) and not torch.equal(now, before)
