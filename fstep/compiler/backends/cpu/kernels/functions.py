"""Lets Inductor's kernels use the functions of `functions.h`."""

import re

from fstep.compiler.backends.cpu.steps import Launch

_CALL = re.compile(r"\b(tmp\d+(?:\.neg\(\))?)\.(exp|tanh|erf)\(\)")
_MASK = re.compile(r"at::vec::VecMask<float,1>::from\((?=\w+_ptr\d+ \+)")


def inline_functions(launch: Launch) -> Launch:
    source = _CALL.sub(r"inlined::\2(\1)", launch.kernel.source)
    source = _MASK.sub("inlined::mask(", source)
    return Launch(launch.kernel._replace(source=source), launch.args)
