"""Each name in `without=` changes the code that is generated, and not the result."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fstep
from fstep.compiler.backends.cpu import build, cache, link, processor
from fstep.compiler.backends.inductor.backend import InductorBackend
from fstep.compiler.errors import Unsupported
from fstep.compiler.options import SWITCHES
from tests.compiler.test_replay import Everything
from tests.support import assert_close, interpret, train

pytestmark = pytest.mark.skipif(
    not processor.processor().has_builtin_kernels, reason="needs AVX2 or AVX-512"
)


def language_model():
    def loss(model, tokens):
        return F.cross_entropy(F.dropout(model(tokens)).flatten(0, 2), tokens.flatten())

    return Everything(), loss, torch.randint(7, (2, 3, 5))


def convolution():
    model = nn.Sequential(nn.Conv2d(64, 64, 1, bias=False), nn.BatchNorm2d(64))
    return model, lambda m, x: m(x).square().mean(), torch.randn(4, 64, 16, 16)


def layers():
    model = nn.Sequential(*(part for _ in range(40) for part in (nn.Linear(4, 4), nn.Tanh())))
    return model, lambda m, x: m(x).square().mean(), torch.randn(3, 4)


def recurrent():
    return nn.GRU(2, 3), lambda m, x: m(x)[0].square().mean(), torch.randn(5, 4, 2)


MODELS = dict.fromkeys(SWITCHES, language_model) | {"recurrence": recurrent}
MODELS |= dict.fromkeys(["channels_last", "channel_sums", "convolutions"], convolution)
MODELS["blocks"] = layers
# See test_cuda_back_end.py, test_ladder.py and test_logits.py.
del MODELS["multi_tensor"], MODELS["branches"], MODELS["dynamo"], MODELS["logits"]


@functools.cache
def generated(make, without):
    """The CPU replay's script, kernels and threads. The step then runs without compiling them."""
    found, substitute = [], link.substitute

    def keep(recording, off, threads):
        substitute(recording, off, threads)
        script, kernels = link.write_script(recording)
        found.append((script.source, script.tables, kernels, threads))
        raise Unsupported("the test has what it came for")

    torch.manual_seed(0)
    model, loss, batch = make()
    transform = fstep.chain(
        fstep.skip_nonfinite(), fstep.clip_by_global_norm(0.1), fstep.sgd(0.1, momentum=0.9)
    )
    eager, threads = fstep.make_step(model, loss, transform), torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(link, "substitute", keep)
        patch.setattr(cache, "load", lambda key: None)
        patch.setattr(build, "basic_library", lambda dtype: None)
        patch.setattr(InductorBackend, "compile", interpret)
        torch.set_num_threads(2)  # With one, `serial` has nothing to do.
        try:
            step = fstep.compile(eager, donate=True, fullgraph=True, without=without)
            assert_close(train(step, [batch] * 2), train(eager, [batch] * 2), 1e-5)
        finally:
            torch.set_num_threads(threads)
    return found


@pytest.mark.parametrize("switch", MODELS)
def test_a_switch_changes_the_code(switch):
    if switch == "convolutions" and not processor.processor().is_amd:
        pytest.skip("other processors keep oneDNN's convolutions")
    assert generated(MODELS[switch], switch) != generated(MODELS[switch], ())


@pytest.mark.parametrize("make", [language_model, convolution])
def test_a_switch_that_does_not_apply_changes_nothing(make):
    assert generated(make, "multi_tensor") == generated(make, ()) != []


def test_an_unknown_switch_is_refused():
    with pytest.raises(ValueError, match=r"'atention'.*attention"):
        fstep.compile(lambda state, batch: state, without=["atention"])
