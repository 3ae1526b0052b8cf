"""What is restored is what was saved, in the form of the state that it replaces."""

import collections
import os

import pytest
import torch
from hypothesis import given, settings, strategies as st

import fstep
from tests.checkpoint.common import (
    assert_same,
    bits,
    contents,
    folder,
    make_model,
    make_step,
    names,
    tiny,
    train,
)


def round_trip(directory, state, like=None):
    with fstep.Checkpointer(directory) as checkpoints:
        checkpoints.save(state)
    if like is None:
        like = fstep.tree.map(torch.empty_like, state)
    return fstep.Checkpointer(directory).restore(like=like)


def test_a_resumed_run_ends_on_the_same_bits(tmp_path):
    step = make_step(make_model())
    with fstep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(train(step, step.init(seed=7), 3))
    other = make_step(make_model(seed=1))
    resumed = fstep.Checkpointer(tmp_path).resume(other.init(seed=8))
    assert_same(train(other, resumed, 6), train(step, step.init(seed=7), 6))


def test_with_nothing_saved_resume_starts_and_restore_raises(tmp_path):
    checkpoints, state = fstep.Checkpointer(tmp_path / "new"), tiny(0)
    assert checkpoints.resume(state) is state
    assert (checkpoints.steps(), checkpoints.extra(), checkpoints.metrics()) == ([], None, {})
    with pytest.raises(FileNotFoundError, match="no checkpoint in"):
        checkpoints.restore(like=state)
    assert names(tmp_path) == []


def test_an_absent_step_is_refused_with_those_that_exist(tmp_path):
    round_trip(tmp_path, tiny(5))
    with pytest.raises(FileNotFoundError, match=r"of step 0 .* there: 5\."):
        fstep.Checkpointer(tmp_path).restore(like=tiny(0), step=0)


def test_every_dtype_keeps_every_bit(tmp_path):
    """Random bytes include NaNs with payloads and subnormals."""
    generator = torch.Generator().manual_seed(0)
    raw = torch.randint(256, (2, 4096), dtype=torch.uint8, generator=generator)
    kinds = [f"{kind}{width}" for kind in ("int", "uint") for width in (8, 16, 32, 64)]
    kinds += ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
    kinds += [name for name in dir(torch) if name.startswith(("float8_", "float4_"))]
    carry = {kind: raw.view(getattr(torch, kind)) for kind in kinds}
    carry |= {f"0-d {kind}": leaf[0, 0] for kind, leaf in carry.items()}
    carry |= {"bool": raw > 127, "zeros": torch.zeros(9), "minus zeros": -torch.zeros(9)}
    carry |= {"empty": torch.zeros(0, 3), "conjugate": torch.tensor([1 + 2j]).conj()}
    state = tiny(1).replace(carry=carry)
    assert_same(round_trip(tmp_path, state), state)


def test_strides_are_those_of_like_and_its_memory_is_left_alone(tmp_path):
    values = torch.arange(48.0).view(2, 2, 3, 4)
    forms = {
        "channels_last": torch.zeros(2, 2, 3, 4).to(memory_format=torch.channels_last),
        "transposed": torch.zeros(4, 3, 2, 2).permute(3, 2, 1, 0),
        "sliced": torch.zeros(2, 2, 3, 8)[..., ::2],
        "contiguous": torch.zeros(2, 2, 3, 4),
    }
    saved = dict.fromkeys(forms, values.transpose(0, 1)) | {"expanded": values}
    like = tiny(0).replace(carry=forms | {"expanded": torch.zeros(4).expand(2, 2, 3, 4)})
    found = round_trip(tmp_path, tiny(1).replace(carry=saved), like).carry
    assert all(torch.equal(found[name], saved[name]) for name in saved)
    assert all(found[name].stride() == form.stride() for name, form in forms.items())
    assert len({leaf.data_ptr() for leaf in found.values()}) == 5
    assert all(leaf.data_ptr() % 64 == 0 for leaf in found.values())
    assert not any(leaf.any() for leaf in like.carry.values())


@pytest.mark.filterwarnings("ignore:Sparse (CSR tensor support|invariant checks)")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_buffer(tmp_path, layout):
    def with_graph(dense):
        return tiny(1).replace(buffers={"graph": dense.to_sparse(layout=layout)})

    graph = torch.tensor([[0.0, 2.0], [3.0, 0.0]])
    found = round_trip(tmp_path, with_graph(graph), with_graph(torch.eye(2))).buffers["graph"]
    assert found.layout == layout
    assert torch.equal(found.to_dense(), graph)
    with pytest.raises(ValueError, match="graph/2x2/values is float32"):
        fstep.Checkpointer(tmp_path).restore(like=with_graph(torch.eye(2, 3)))


def test_containers_and_order_are_those_of_like(tmp_path):
    pair = collections.namedtuple("pair", "h c")
    one, two = torch.ones(1), torch.full((1,), 2.0)
    state = tiny(1).replace(carry={"a": pair(one, two), "b": [None, {3: two}], "c": {}})
    like = tiny(0).replace(carry={"c": {}, "b": [None, {3: one}], "a": pair(two, one)})
    found = round_trip(tmp_path, state, like).carry
    assert list(found) == ["c", "b", "a"]
    assert (found["a"].h, found["a"].c, found["b"][0], found["b"][1][3]) == (1, 2, None, 2)


def test_names_that_orbax_would_confuse_stay_apart(tmp_path):
    keys = ["a.b", "a/b", "a%2Fb", "", "%", ".", "..", "A", "zarr.json", "é 重み", "0", "\n", "\0"]
    carry = {key: torch.tensor(i) for i, key in enumerate(keys)}
    carry["a"] = {"b": torch.tensor(-1), "": torch.tensor(-2), "c": [torch.tensor(-3)]}
    state = tiny(1).replace(carry=carry)
    assert_same(round_trip(tmp_path, state), state)


trees = st.recursive(
    st.lists(st.integers(0, 3), max_size=3).map(lambda shape: torch.zeros(shape)),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=8,
)


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(carry=trees)
def test_any_tree(tmp_path_factory, carry):
    counter = iter(range(1000))
    state = tiny(1).replace(carry=fstep.tree.map(lambda leaf: leaf + next(counter), carry))
    assert_same(round_trip(tmp_path_factory.mktemp("tree"), state), state)


@pytest.mark.parametrize(
    "name", ["a b", "é重み", "a%20b#c?d=e", "[x]**", "a\\b", "a.orbax-checkpoint-tmp"]
)
def test_any_directory_name(tmp_path, name):
    assert_same(round_trip(tmp_path / name / "run", tiny(1)), tiny(1))
    assert names(tmp_path) == [name]


def test_a_relative_path_is_fixed_when_it_is_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with fstep.Checkpointer("runs/a") as checkpoints:
        os.chdir(tmp_path.parent)
        checkpoints.save(tiny(1))
    assert folder(tmp_path / "runs/a", 1).is_dir()
    assert_same(checkpoints.restore(like=tiny(0)), tiny(1))


def test_a_run_may_be_moved(tmp_path):
    round_trip(tmp_path / "a", tiny(1))
    (tmp_path / "a").rename(tmp_path / "b")
    assert_same(fstep.Checkpointer(tmp_path / "b").resume(tiny(0)), tiny(1))


def test_states_of_different_forms_follow_each_other_in_any_mode(tmp_path):
    states = [tiny(1), tiny(2), tiny(3, size=99), tiny(4)]
    with fstep.Checkpointer(tmp_path, keep=None) as checkpoints:
        with torch.inference_mode(), torch.device("meta"):
            checkpoints.save(states[0])
        for state in states[1:]:
            checkpoints.save(state)
    for state in states:
        assert_same(checkpoints.restore(like=state, step=state.step), state)


def test_plain_orbax_reads_the_arrays(tmp_path):
    half = torch.tensor([[1.5, -2.0]], dtype=torch.bfloat16)
    round_trip(tmp_path, tiny(3).replace(carry={"half": half}))
    from orbax.checkpoint import v1 as ocp

    arrays = ocp.load(folder(tmp_path, 3) / "shard_0")
    assert arrays["params/w"].tolist() == [3.0] * 4
    assert arrays["carry/half"].dtype.name == "bfloat16"
    assert arrays["carry/half"].tobytes() == bits(half)


def test_no_time_is_spent_on_compression(tmp_path):
    state = tiny(1, size=10_000)
    round_trip(tmp_path, state)
    assert any(bits(state.params["w"]) in data for data in contents(tmp_path).values())


@pytest.mark.gpu
def test_a_checkpoint_moves_between_devices(tmp_path):
    on_gpu = make_step(make_model().cuda()).init()
    on_cpu = round_trip(tmp_path / "a", on_gpu, make_step(make_model(seed=1)).init())
    back = round_trip(tmp_path / "b", on_cpu, on_gpu)
    assert_same(back, on_gpu)
    devices = [[leaf.device for leaf in fstep.tree.leaves(state)] for state in (back, on_gpu)]
    assert devices[0] == devices[1]
    assert all(leaf.is_cpu for leaf in fstep.tree.leaves(on_cpu))
