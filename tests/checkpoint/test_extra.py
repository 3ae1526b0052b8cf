"""`extra` comes back as it went in, without pickle."""

import argparse
import collections
import json
import math
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

import fstep
from fstep.checkpoint import extras
from tests.checkpoint.common import folder, names, tiny

EXTRA = {
    "numbers": [0, -0.0, 1.0, True, None, 2**80, 0.1 + 0.2, math.nan, -math.inf, 1 - 2j],
    "text": ["", "é\0\ud800", b"\xff\0", Path("a/b"), torch.bfloat16, torch.device("cuda:1")],
    "keys": {1: "int", "1": "str", (1, 2): "tuple", None: "none", "$tuple": [1]},
    "disguised": {"$bytes": "AAAA"},
    "containers": [(), (1, [2]), {3}, frozenset(), collections.OrderedDict(a=1), torch.Size([2])],
    "tensors": [torch.tensor(1.5).bfloat16(), torch.arange(6).view(2, 3).T, torch.zeros(0, 2)],
    "arrays": [np.eye(2, dtype=">f4"), np.array(["a"]), np.array(2), np.float64(1), np.int8(2)],
    "generators": [random.Random(0).getstate(), np.random.default_rng(0).bit_generator.state],
}


def test_types_and_values_come_back(tmp_path, monkeypatch):
    with fstep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(tiny(1), extra=EXTRA)
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    checkpoints.resume(tiny(0))
    assert repr(checkpoints.extra()) == repr(EXTRA)
    json.loads((folder(tmp_path, 1) / "fstep.json").read_text(), parse_constant=pytest.fail)


atoms = st.none() | st.integers() | st.floats() | st.binary() | st.text("$tuple", max_size=6)
values = st.recursive(
    atoms, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(atoms, inner)
)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(values)
def test_any_nest(value):
    text = json.dumps(extras.encode(value, "extra"), allow_nan=False)
    assert repr(extras.decode(json.loads(text))) == repr(value)


def test_neither_side_sees_later_changes(tmp_path):
    extra = {"seen": [1], "sums": torch.zeros(2)}
    checkpoints = fstep.Checkpointer(tmp_path)
    checkpoints.save(tiny(1), extra=extra)
    extra["seen"].append(2)
    extra["sums"] += 1
    checkpoints.resume(tiny(0))
    checkpoints.extra()["seen"].append(3)
    assert repr(checkpoints.extra()) == repr({"seen": [1], "sums": torch.zeros(2)})


def test_after_resume_it_is_that_of_the_state_until_the_next_save(tmp_path):
    checkpoints = fstep.Checkpointer(tmp_path)
    checkpoints.save(tiny(1), extra=1)
    checkpoints.resume(tiny(0))
    with fstep.Checkpointer(tmp_path) as another:
        another.save(tiny(2), extra=2)
    assert (checkpoints.extra(), checkpoints.extra(2)) == (1, 2)
    checkpoints.save(tiny(3), extra=3)
    assert checkpoints.extra() == 3


@pytest.mark.parametrize(
    "value", [argparse.Namespace(lr=1), print, np.array([{}]), torch.ones(1, device="meta")]
)
def test_what_would_need_pickle_is_refused_by_its_path(tmp_path, value):
    with pytest.raises(TypeError, match=r"extra\['config'\]\[0\] is"):
        fstep.Checkpointer(tmp_path).save(tiny(1), extra={"config": [value]})
    assert names(tmp_path) == []


@pytest.mark.filterwarnings("ignore:.*set_vital.*")
def test_torchdata_goes_on_where_it_was(tmp_path):
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(range(20), batch_size=2, shuffle=True)
    batches = iter(loader)
    next(batches)
    checkpoints = fstep.Checkpointer(tmp_path)
    checkpoints.save(tiny(1), extra=loader.state_dict())
    resumed = StatefulDataLoader(range(20), batch_size=2, shuffle=True)
    resumed.load_state_dict(checkpoints.extra())
    assert [batch.tolist() for batch in resumed] == [batch.tolist() for batch in batches]
