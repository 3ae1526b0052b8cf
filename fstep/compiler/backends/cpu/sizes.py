"""Symbolic sizes in a recording, which a script computes at each call."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

from fstep.compiler.errors import Unsupported


class Factor(NamedTuple):
    """An integer that is not known until a call.

    Attributes:
        text: A Python expression for it.
        hint: A typical value.
        least: Its lower bound, if it has one.
        is_given: Whether it is known when a call begins, and does not depend on data.
    """

    text: str
    hint: int
    least: int | None
    is_given: bool


class Size:
    """A polynomial in factors. Its `repr` is a Python expression.

    Two are equal only if they are at every call. Anything else that needs the value raises
    `Unsupported`, so that no choice is made for one size and then used for all.
    """

    def __init__(self, terms: Mapping[tuple[Factor, ...], int]) -> None:
        self.terms = terms

    def __add__(self, other: Any) -> Any:
        total = Counter(self.terms)
        total.update(_terms(other))
        return _simplified(total)

    def __mul__(self, other: Any) -> Any:
        total = Counter[tuple[Factor, ...]]()
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                total[tuple(sorted(left + right))] += a * b
        return _simplified(total)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __pow__(self, power: int) -> Any:
        return math.prod([self] * power) if power >= 0 else self._refuse()

    def __floordiv__(self, other: Any) -> Any:
        if type(other) is not int or other < 1:
            return _applied("({}) // ({})", int.__floordiv__, self, other)
        if content(self) % other == 0:
            return _simplified({term: n // other for term, n in self.terms.items()})
        return _applied("({}) // {}", int.__floordiv__, self, other, is_monotonic=True)

    def __rfloordiv__(self, other: Any) -> Any:
        return _applied("({}) // ({})", int.__floordiv__, other, self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __repr__(self) -> str:
        products = ([str(n), *(f.text for f in term)] for term, n in sorted(self.terms.items()))
        return " + ".join("*".join(parts).removeprefix("1*") for parts in products)

    def _refuse(self, *_: Any) -> NoReturn:
        raise Unsupported("it needs the value of a symbolic size")

    __bool__ = __index__ = __float__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __truediv__ = __rtruediv__ = _refuse


def symbol(text: str, hint: int, least: int | None, *, is_given: bool) -> Any:
    return Size({(Factor(text, hint, least, is_given),): 1})


def hint(size: Any) -> int:
    """A typical value, for choices that change nothing but the speed."""
    return sum(n * math.prod(f.hint for f in term) for term, n in _terms(size).items())


def least(size: Any) -> int | None:
    """A lower bound, if one is easy to see."""
    total: Any = 0
    for term, n in _terms(size).items():
        if any(factor.least is None for factor in term):
            return None
        total += n * math.prod(Size({(factor,): 1}) + factor.least for factor in term)
    terms = _terms(total)  # Each factor now counts from its own bound.
    return terms.get((), 0) if all(n > 0 for term, n in terms.items() if term) else None


def is_positive(size: Any) -> bool:
    """Whether it is known to be at least 1 at every call."""
    return (least(size) or 0) > 0


def is_given(size: Any) -> bool:
    """Whether it is known when a call begins."""
    return all(factor.is_given for term in _terms(size) for factor in term)


def content(size: Any) -> int:
    """The greatest common divisor of its coefficients."""
    return math.gcd(*_terms(size).values())


def maximum(*sizes: Any) -> Any:
    return _applied(f"max({'{}, ' * len(sizes)})", max, *sizes, is_monotonic=True)


def minimum(*sizes: Any) -> Any:
    return _applied(f"min({'{}, ' * len(sizes)})", min, *sizes, is_monotonic=True)


def _applied(
    form: str, function: Callable[..., int], *args: Any, is_monotonic: bool = False
) -> Any:
    """A function of sizes that is no polynomial, as a factor."""
    if not any(isinstance(size, Size) for size in args):
        return function(*args)
    bounds = list(map(least, args))
    bound = function(*bounds) if is_monotonic and None not in bounds else None
    typical = function(*map(hint, args))
    return symbol(f"({form.format(*args)})", typical, bound, is_given=all(map(is_given, args)))


def _terms(size: Any) -> Mapping[tuple[Factor, ...], int]:
    if isinstance(size, Size):
        return size.terms
    if not isinstance(size, int):
        raise Unsupported(f"it computes with a symbolic size and a {type(size).__name__}")
    return {(): size}


def _simplified(terms: Mapping[tuple[Factor, ...], int]) -> Any:
    terms = {term: n for term, n in terms.items() if n}
    return Size(terms) if any(terms) else terms.get((), 0)
