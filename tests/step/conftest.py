import pytest

import fstep


@pytest.fixture(params=["eager", "compiled"])
def route(request, without_inductor):
    """Makes of a step the function that the test calls."""
    if request.param == "eager":
        return lambda step: step
    return lambda step: fstep.compile(step, donate=True, fullgraph=True)
