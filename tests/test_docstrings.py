"""Every public callable describes its arguments and its result."""

import ast
import inspect
import re
from collections import Counter
from pathlib import Path

import pytest

import fstep
from fstep.compiler.wrapper import Wrapper
from fstep.step.evaluation import EvalStep
from fstep.step.train import Step

MADE_BY_FUNCTIONS = (Step, EvalStep, Wrapper, fstep.TrainState)


def public_callables():
    found = [Step, EvalStep, Wrapper]
    for value in (getattr(fstep, name) for name in fstep.__all__):
        found += [getattr(value, k) for k in value.__all__] if inspect.ismodule(value) else [value]
    for value in filter(callable, found):
        if not (inspect.isclass(value) and issubclass(value, (BaseException, *MADE_BY_FUNCTIONS))):
            yield value
        for name in vars(value) if inspect.isclass(value) else ():
            is_public = name == "__call__" or not name.startswith("_")
            if is_public and inspect.isfunction(method := getattr(value, name, None)):
                yield method


@pytest.mark.parametrize("function", list(public_callables()), ids=lambda f: f.__qualname__)
def test_arguments_and_result_are_described(function):
    text = inspect.getdoc(function)
    signature = inspect.signature(function.__init__ if inspect.isclass(function) else function)
    has_own_init = not inspect.isclass(function) or "__init__" in vars(function)
    described = set(re.findall(r"^    \**(\w+): \S", text, re.MULTILINE))
    assert not has_own_init or set(signature.parameters) - {"self"} <= described
    if signature.return_annotation not in (None, signature.empty) and "[None]" not in str(
        signature
    ):
        assert re.search(r"^(Returns|Yields):$", text, re.MULTILINE)


def test_no_two_classes_have_one_name():
    trees = [ast.parse(path.read_text()) for path in Path(fstep.__file__).parent.rglob("*.py")]
    names = Counter(n.name for tree in trees for n in tree.body if isinstance(n, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
