"""Models that torch's `parallelize_module` has split, against the plain model in one process."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

import fstep
from fstep.distributed import buckets
from tests.parallel.common import assert_same_metrics, everyones, routed
from tests.parallel.ranks import mesh_of, on_ranks
from tests.support import assert_close, assert_refused, assert_same, full_chain

WORDS = 11  # No number of ranks divides it.


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(WORDS, 6), nn.LayerNorm(6)
        self.up, self.down = nn.Linear(6, 12), nn.Linear(12, 6)
        self.plain, self.head = nn.Linear(6, 6), nn.Linear(6, WORDS)

    def forward(self, tokens):
        x = self.embed(tokens)
        return self.head(self.plain(self.down(self.up(self.norm(x)).tanh())))


def plan():
    return {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=Shard(1)),
        "down": RowwiseParallel(),
        "head": ColwiseParallel(output_layouts=Replicate()),
    }


def loss_fn(model, tokens):
    logits = model(tokens)
    loss = F.cross_entropy(logits.flatten(0, 1), tokens.flip(1).flatten())
    return loss, {"first": fstep.Output(logits[:, 0, 0])}


@functools.cache
def named_mesh(*sizes):
    names, shape = zip(*sizes, strict=True)
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


def mesh_with(**sizes):
    return named_mesh(*sizes.items())


def split(model, mesh):
    return parallelize_module(copy.deepcopy(model), mesh["tp"], plan())


def data_ranks(mesh):
    """The ranks that share the data with this one."""
    along = mesh.mesh.movedim(mesh.mesh_dim_names.index("tp"), 0)
    return along[mesh["tp"].get_local_rank()].flatten().tolist()


def share(batch, mesh):
    ranks = data_ranks(mesh)
    return batch.tensor_split(len(ranks))[ranks.index(dist.get_rank())]


def batches(count=3, size=5):
    return list(torch.randint(WORDS, (count, size, 4)))


def compare(mesh, transform, route="eager", model=None, tolerance=1e-9, **options):
    model = model or Net().double()
    alone = fstep.make_step(model, loss_fn, transform)
    step = routed(
        fstep.make_step(split(model, mesh), loss_fn, transform, mesh=mesh, **options), route
    )
    state, expected = step.init(), alone.init()
    for batch in batches():
        state, metrics = step(state, share(batch, mesh))
        expected, wanted = alone(expected, batch)
        assert_same_metrics(metrics, wanted, tolerance)
    assert_close(fstep.unshard(state), expected, tolerance)
    return state


@pytest.mark.parametrize(
    ("sizes", "shard", "route"),
    [
        ({"tp": 4}, None, "eager"),
        ({"dp": 2, "tp": 2}, None, "compiled"),
        ({"dp": 2, "tp": 2}, "optimizer", "eager"),
        ({"dp": 2, "tp": 2}, "params", "compiled"),
        ({"tp": 2, "dp": 2}, "params", "eager"),
        ({"replicas": 2, "shards": 1, "tp": 2}, None, "eager"),
        ({"replicas": 1, "shards": 2, "tp": 2}, "params", "eager"),
    ],
)
@on_ranks(4)
def test_it_equals_one_process(sizes, shard, route):
    state = compare(mesh_with(**sizes), full_chain(), route, shard=shard)
    parts = sizes["tp"] * (2 if shard == "params" else 1)
    for name in ("up.weight", "down.weight"):
        leaf = state.params[name]
        assert leaf.to_local().numel() == 72 // parts
        assert_same(leaf.full_tensor(), fstep.unshard(leaf))


@on_ranks(2, inductor=True)
def test_inductor_compiles_it():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    mesh, plan = mesh_with(tp=2), {"0": ColwiseParallel(), "2": RowwiseParallel()}
    parallel = parallelize_module(copy.deepcopy(model), mesh, plan)
    step = fstep.make_step(parallel, lambda m, x: m(x).square().mean(), fstep.sgd(1.0), mesh=mesh)
    x = torch.randn(5, 3).double()
    state, _ = routed(step, "compiled")(step.init(), x)
    model(x).square().mean().backward()
    expected = {name: p.detach() - p.grad for name, p in model.named_parameters()}
    assert_close(dict(fstep.unshard(state.params)), expected)


@pytest.mark.parametrize("route", ["eager", "compiled"])
@on_ranks(2)
def test_a_llama_with_checkpointing_and_changing_lengths(route):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, num_hidden_layers=1, **sizes)).double()
    mesh, styles = mesh_with(tp=2), {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
    plan = {f"model.{k}": styles[v]() for k, v in model.config.base_model_tp_plan.items()}
    parallel = parallelize_module(copy.deepcopy(model), mesh, plan)
    transform = fstep.chain(fstep.clip_by_global_norm(0.1), fstep.sgd(1.0))
    alone = fstep.make_step(model, fstep.token_loss, transform)
    step = fstep.make_step(parallel, fstep.token_loss, transform, mesh=mesh, remat="model.layers.*")
    step = routed(step, route)
    state, expected = step.init(), alone.init()
    for length in (5, 7, 6):
        tokens = torch.randint(WORDS, (3, length))
        batch = {"input_ids": tokens, "labels": tokens}
        (state, _), (expected, _) = step(state, batch), alone(expected, batch)
    assert_close(fstep.unshard(state), expected, 1e-6)  # Its loss is in fp32.


@on_ranks(2)
def test_the_loss_may_be_taken_on_split_logits():
    model, mesh, (batch,) = Net().double(), mesh_with(tp=2), batches(1)
    styles = plan() | {"head": ColwiseParallel(use_local_output=False)}
    parallel = parallelize_module(copy.deepcopy(model), mesh, styles)
    step = fstep.make_step(parallel, lambda m, b: loss_fn(m, b)[0], fstep.sgd(1.0), mesh=mesh)
    alone = fstep.make_step(model, step.loss_fn, fstep.sgd(1.0))
    with loss_parallel():
        state, _ = step(step.init(), batch)
    assert_close(fstep.unshard(state), alone(alone.init(), batch)[0])


@on_ranks(4)
def test_transforms_that_look_across_a_leaf_see_all_of_it():
    mesh = mesh_with(dp=2, tp=2)
    for transform in (
        fstep.adafactor(0.01),
        fstep.lamb(0.01),
        fstep.from_torch(torch.optim.NAdam),
        fstep.quantize_state(fstep.adam(0.01)),
    ):
        compare(mesh, transform, shard="params", microbatches=2, tolerance=1e-6)


@pytest.mark.parametrize("route", ["eager", "compiled"])
@on_ranks(4)
def test_weights_are_gathered_by_block_within_their_part(route):
    model = Net().double()
    model.down.weight.requires_grad_(False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "BUCKET_BYTES", 256)
        compare(mesh_with(dp=2, tp=2), full_chain(), route, model, shard="params")


@on_ranks(4)
def test_a_nan_in_one_part_of_a_gradient_stops_all_ranks():
    mesh = mesh_with(dp=2, tp=2)

    def spoiled(model, tokens):
        part = model.up.weight.to_local()
        return (
            loss_fn(model, tokens)[0] + (part - part.detach() + (dist.get_rank() != 3)).sqrt().sum()
        )

    step = fstep.make_step(split(Net().double(), mesh), spoiled, full_chain(), mesh=mesh)
    before = step.init()
    after, metrics = step(before, share(batches()[0], mesh))
    assert metrics["skipped"]
    assert_refused(fstep.unshard(after), fstep.unshard(before))


@on_ranks(4)
def test_a_checkpoint_resumes_to_the_same_bits_and_opens_on_other_meshes(tmp_path):
    folder, model, mesh = everyones(tmp_path)[0], Net().double(), mesh_with(dp=2, tp=2)
    model.down.weight.requires_grad_(False)

    def make(mesh, model, **options):
        return fstep.make_step(model, loss_fn, full_chain(), mesh=mesh, **options)

    step, (first, second, _) = make(mesh, split(model, mesh), shard="params"), batches()
    state, _ = step(step.init(), share(first, mesh))
    with fstep.Checkpointer(folder) as checkpoints:
        checkpoints.save(state)
        resumed = checkpoints.resume(step.init(seed=1))
        ends = [step(each, share(second, mesh))[0] for each in (state, resumed)]
        assert_same(*map(fstep.unshard, ends))
        wide = mesh_with(tp=4)
        others = [make(wide, split(model, wide)), make(mesh_of(), model, shard="params")]
        for other in others:
            assert_same(fstep.unshard(checkpoints.restore(like=other.init())), fstep.unshard(state))
            assert_same(fstep.unshard(other.init(state=state)), fstep.unshard(state))
    with fstep.alone():
        alone = fstep.Checkpointer(folder).restore(like=make(None, model).init())
    assert_same(alone, fstep.unshard(state))


@on_ranks(4)
def test_weights_go_in_and_out_through_safetensors(tmp_path):
    folder, model, mesh = everyones(tmp_path)[0], Net().double(), mesh_with(dp=2, tp=2)
    with torch.device("meta"):
        hollow = parallelize_module(Net().double(), mesh["tp"], plan())
    step = fstep.make_step(hollow, loss_fn, fstep.sgd(), mesh=mesh, shard="params")
    state = step.init(weights=model.state_dict())
    fstep.save_safetensors(hollow, state, folder)
    for loaded in (state, step.init(weights=folder)):
        assert_same(dict(fstep.unshard(loaded.params)), dict(model.state_dict()))
    assert sum(fstep.Histogram(state.params["down.weight"]).counts) == 72


@pytest.mark.parametrize("count", [1, 7])
@on_ranks(4)
def test_evaluation_counts_each_example_once(count):
    model, mesh, data = Net().double(), mesh_with(dp=2, tp=2), batches(1, count)[0]
    parallel = split(model, mesh)
    step = fstep.make_step(parallel, loss_fn, full_chain(), mesh=mesh, shard="params")
    loader = fstep.StepLoader(data, 3, shuffle=False, ranks=data_ranks(mesh))
    state = fstep.fit(step, step.init(), loader, steps=2)
    eval_step = fstep.make_eval_step(parallel, loss_fn, mesh=mesh, weights="ema")
    scores = fstep.evaluate(eval_step, state, loader, gather=True)
    whole = fstep.unshard(state)
    wanted = fstep.make_eval_step(model, loss_fn, weights="ema")(whole, data)
    assert scores["examples"] == count
    assert scores["loss"] == pytest.approx(float(wanted["loss"]), rel=1e-9)
    assert_close(scores["first"].tree, wanted["first"].tree)
    own = eval_step(state, share(data, mesh))
    assert_same_metrics(own, wanted)
    assert_close(fstep.gather(own["first"], ranks=data_ranks(mesh)).tree, wanted["first"].tree)
    with fstep.bind(parallel, state, weights="ema"):
        assert_close(parallel(data)[:, 0, 0].detach(), wanted["first"].tree)


@on_ranks(2)
def test_mistakes_are_named():
    mesh = mesh_with(tp=2)
    model = split(Net().double(), mesh)
    with pytest.raises(ValueError, match="needs the mesh"):
        fstep.make_step(model, loss_fn, fstep.sgd())
    with pytest.raises(ValueError, match="gradients="):
        fstep.make_step(model, loss_fn, fstep.sgd(), mesh=mesh, gradients=fstep.sam(0.1))
    step = fstep.make_step(model, loss_fn, fstep.sgd(), mesh=mesh)
    state, data = step.init(), batches()
    with pytest.raises(ValueError, match="not split as the model is"):
        step(fstep.unshard(state), data[0])
    rank = dist.get_rank()
    for batch in (data[rank], data[0].roll(rank, 0), data[rank].numpy()):
        with pytest.raises(fstep.RankError, match="different batches"):
            step(state, batch)

    model = nn.Sequential(nn.Linear(3, 4), nn.PReLU(), nn.Linear(4, 2))
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    step = fstep.make_step(model, lambda m, x: m(x).square().mean(), fstep.sgd(), mesh=mesh)
    with pytest.raises(fstep.RankError, match="acts on a split activation"):
        step(step.init(), torch.randn(5, 3))
