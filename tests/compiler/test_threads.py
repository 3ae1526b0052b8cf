import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fstep.compiler.backends.threads import is_small, with_serial_products


@pytest.mark.parametrize(
    ("rows", "inner", "columns", "expected"),
    [(8, 100, 100, True), (180, 180, 180, False), (1, 40_000, 1, False)],
)
def test_a_graph_is_small_if_its_tensors_and_products_are(rows, inner, columns, expected):
    traced = make_fx(lambda a, b: a @ b)(torch.ones(rows, inner), torch.ones(inner, columns))
    assert is_small(traced.graph) is expected


def test_the_number_of_threads_is_put_back_after_an_error():
    before = torch.__config__.parallel_info()
    with pytest.raises(ZeroDivisionError):
        with_serial_products(lambda arguments: 1 / 0)([])
    assert torch.__config__.parallel_info() == before
