"""Lists of file names and subclasses of Tensor in a compiled step's batch."""

from pathlib import Path

import pytest
import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass

import fstep
from tests.support import assert_close, batch_of, classify, mlp, train

pytestmark = pytest.mark.usefixtures("without_inductor")


def both(loss_fn, model=None, **options):
    step = fstep.make_step(model or mlp(), loss_fn, fstep.sgd(0.5))
    return step, fstep.compile(step, **{"fullgraph": True} | options)


def names(count, kind=list, item=str):
    return kind(item(f"{count}/{index}.png") for index in range(count))


@pytest.mark.parametrize(("kind", "item"), [(list, str), (tuple, Path)])
def test_names_of_any_length_share_a_graph_and_come_back(kind, item):
    def loss_fn(model, batch):
        return classify(model, batch), {"files": fstep.Output(batch["files"])}

    eager, step = both(loss_fn)
    data = [batch_of() | {"files": names(count, kind, item)} for count in range(1, 16)]
    assert_close(train(step, data), train(eager, data))
    assert step(step.init(), data[3])[1]["files"].tree == data[3]["files"]
    assert step.compilations == 1


def test_a_name_for_each_example_does_not_keep_sizes_from_being_symbolic():
    eager, step = both(lambda model, batch: classify(model, batch[1]), exact_shapes=1)
    data = [[names(size, tuple), batch_of(size)] for size in range(2, 12)]
    assert_close(train(step, data), train(eager, data))
    assert step.compilations == 2


@pytest.mark.parametrize("read", [len, lambda files: len(files[-1])])
def test_a_loss_may_read_them(read):
    eager, step = both(lambda model, batch: classify(model, batch) * read(batch["files"]))
    data = [batch_of() | {"files": names(count)} for count in (2, 11, 2)]
    assert_close(train(step, data), train(eager, data))
    assert step.compilations == 2


@pytest.mark.parametrize(
    "batch",
    [
        names(3),
        {"files": names(3)},
        ((torch.ones(4), torch.ones(5), torch.ones(6)), names(3, tuple)),
    ],
)
def test_they_count_the_examples_where_nothing_else_does(batch):
    _, step = both(lambda model, _: model["w"], {"w": torch.ones(())})
    assert step(step.init(), batch)[1]["examples"] == 3


class Image(Tensor):
    """As in torchvision, a copy keeps the class and its attributes, and other results are plain."""

    def __new__(cls, data, scale=1.0):
        image = data.as_subclass(cls)
        image.scale = scale
        return image

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
        if function in (Tensor.clone, Tensor.to, Tensor.detach) and isinstance(args[0], cls):
            return cls(result, args[0].scale)
        return result.as_subclass(Tensor) if isinstance(result, cls) else result


def by_class(model, batch):
    x = batch["x"]
    return classify(model, batch | {"x": x.mul_(x.scale) if isinstance(x, Image) else -x})


def test_a_subclass_keeps_its_class_and_attributes_in_one_graph():
    eager, step = both(by_class)
    plain = [batch_of() for _ in range(4)]
    data = [b | {"x": Image(b["x"], scale)} for b, scale in zip(plain, (2, 2, 3), strict=False)]
    assert_close(train(step, data + plain), train(eager, data + plain))
    assert step.compilations == 3


def test_a_subclass_in_the_result_takes_a_lower_rung():
    def loss_fn(model, batch):
        return classify(model, batch), {"x": fstep.Output(batch["x"])}

    (_, step), batch = both(loss_fn, fullgraph=False), batch_of()
    with pytest.warns(fstep.FallbackWarning, match="the result holds a Image"):
        assert type(step(step.init(), batch | {"x": Image(batch["x"])})[1]["x"].tree) is Image
