import torch

from fstep.distributed import buffers


def test_memory_is_used_again_only_when_no_view_has_it_and_is_freed_when_idle():
    def new():
        return buffers.empty_buffer(torch.zeros(()), 4, 2**17)

    buffers.free()
    row = new().fill_(1)[3]
    assert not new().any()
    row.fill_(2)
    del row
    buffers.age()
    assert new()[3].eq(2).all()
    buffers.age()
    buffers.age()
    assert not new().any()
