import torch

from fstep.compiler.workspace import with_workspace

ALLOCATED = []
reinterpret_tensor = torch.as_strided


def empty_strided_cpu(shape, stride, dtype):
    ALLOCATED.append(shape)
    return torch.empty_strided(shape, stride, dtype=dtype)


def generated(args):
    (arg0,) = args
    buf0 = empty_strided_cpu((2,), (1,), torch.float32)
    torch.mul(arg0, 2, out=buf0)
    buf1 = empty_strided_cpu((1, 2), (2, 1), torch.float32)
    torch.add(reinterpret_tensor(buf0, (1, 2), (2, 1), 0), 1, out=buf1)
    del buf0
    buf2 = buf1.view(2)
    return (buf2,)


def test_small_buffers_are_made_once_unless_they_may_be_returned():
    call = with_workspace(generated, inputs=1, outputs=1)
    results = [call([torch.full((2,), value)])[0] for value in (1.0, 2.0, 3.0)]
    assert [result.tolist() for result in results] == [[3, 3], [5, 5], [7, 7]]
    assert (ALLOCATED.count((2,)), ALLOCATED.count((1, 2))) == (1, 3)


def test_code_with_other_ends_than_the_graph_is_left_alone():
    assert with_workspace(generated, inputs=1, outputs=2) is None
