"""Lets Inductor's kernels use the functions of `functions.h`."""

import re

from fstep.compiler.backends.cpu.steps import Launch

_CALL = re.compile(r"\b(tmp\d+(?:\.neg\(\))?)\.(exp|tanh|erf)\(\)")


def inline_functions(launch: Launch) -> Launch:
    source = _CALL.sub(r"inlined::\2(\1)", launch.kernel.source)
    return Launch(launch.kernel._replace(source=source), launch.args)
