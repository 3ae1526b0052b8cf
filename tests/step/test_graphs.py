"""torch_geometric's graphs as batches, against a plain torch loop."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.nn import GCNConv, SAGEConv, global_mean_pool

import fstep
from tests.support import assert_close, assert_matches, torch_train, train

WRITES = ("author", "writes", "paper")


def graph(nodes):
    x, edges = torch.randn(nodes, 4).double(), torch.randint(nodes or 1, (2, 2 * nodes))
    return Data(x=x, edge_index=edges, y=torch.randint(3, (1,)), name=f"{nodes}.mol")


def hetero_graph(nodes):
    data = HeteroData(y=torch.randint(3, (1,)))
    data["paper"].x, data["author"].x = torch.randn(2, nodes, 4).double()
    data[WRITES].edge_index = torch.randint(nodes, (2, nodes + 1))
    return data


def collated(make, *nodes, **options):
    return Batch.from_data_list([make(count) for count in nodes], **options)


class GCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = GCNConv(4, 5), nn.Linear(5, 3)

    def forward(self, data):
        return self.head(global_mean_pool(self.conv(data.x, data.edge_index).tanh(), data.batch))


class HeteroSAGE(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = SAGEConv(4, 3)

    def forward(self, data):
        x = self.conv((data["author"].x, data.x_dict["paper"]), data[WRITES].edge_index)
        return global_mean_pool(x, data["paper"].get("batch"))


def classify(model, data):
    return F.cross_entropy(model(data), data.y)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.5)


KINDS = pytest.mark.parametrize(("net", "make"), [(GCN, graph), (HeteroSAGE, hetero_graph)])


@KINDS
@pytest.mark.parametrize("microbatches", [1, 2])
def test_training_equals_a_torch_loop(route, net, make, microbatches):
    model, data = net().double(), [collated(make, 3, 5, 4) for _ in range(2)]
    step = route(fstep.make_step(model, classify, fstep.sgd(0.5), microbatches=microbatches))
    assert_matches(model, train(step, data), torch_train(model, classify, data, sgd))


def test_a_gcn_is_one_graph_for_batches_of_any_size(without_inductor):
    model, data = GCN().double(), [collated(graph, 3, 4, nodes) for nodes in (5, 6, 9, 7)]
    step = fstep.make_step(model, classify, fstep.sgd(0.5))
    compiled = fstep.compile(step, fullgraph=True, exact_shapes=1)
    assert_matches(model, train(compiled, data), torch_train(model, classify, data, sgd))
    assert compiled.compilations == 2


def test_pooling_is_as_in_torch_when_the_last_graph_has_no_node(route):
    def loss_fn(model, data):
        return model(data).square().mean()

    model, data = GCN().double(), [collated(graph, 3, 2, 2), collated(graph, 3, 4, 0)]
    step = route(fstep.make_step(model, loss_fn, fstep.sgd(0.5)))
    assert_matches(model, train(step, data), torch_train(model, loss_fn, data, sgd))


@pytest.mark.parametrize("collate", [Batch.from_data_list, list])
def test_evaluation_weighs_each_graph_alike(route, collate):
    def loss_fn(model, data):
        y = torch.cat([each.y for each in data]) if isinstance(data, list) else data.y
        return (model["w"] * y).mean()

    graphs = [Data(x=torch.ones(3, 1), y=torch.tensor([y])) for y in [0.0] * 9 + [10.0]]
    model, loader = {"w": torch.ones(())}, [collate(graphs[:9]), collate(graphs[9:])]
    state = fstep.make_step(model, loss_fn, fstep.sgd()).init()
    found = fstep.evaluate(route(fstep.make_eval_step(model, loss_fn)), state, loader)
    assert found == {"loss": 1.0, "examples": 10.0}


@pytest.mark.parametrize(
    ("batch", "examples"),
    [
        (graph(5), 1),
        (hetero_graph(5), 1),
        (graph(5).update({"batch_size": 3}), 3),
        ((graph(5), torch.arange(4)), 4),
        ({"graphs": collated(hetero_graph, 2, 2, 2)}, 3),
    ],
)
def test_what_counts_as_an_example(batch, examples):
    step = fstep.make_step({"w": torch.ones(())}, lambda model, _: model["w"], fstep.sgd())
    assert step(step.init(), batch)[1]["examples"] == examples


@pytest.mark.parametrize(
    "batch", [graph(3), hetero_graph(3), collated(graph, 2, 3), collated(hetero_graph, 2, 3)]
)
def test_the_loss_gets_a_copy(route, batch):
    def loss_fn(model, data):
        assert type(data) is type(batch)
        store = data.node_stores[0]
        store.x.mul_(2)
        store.x, store.extra = store.x + 1, store.x
        return (model["w"] * store.x).sum()

    store = batch.node_stores[0]
    before = store.x.clone()
    step = route(fstep.make_step({"w": torch.ones(()).double()}, loss_fn, fstep.sgd()))
    assert_close(step(step.init(), batch)[1]["loss"], (2 * before + 1).sum())
    assert torch.equal(store.x, before)
    assert "extra" not in store


def test_microbatches_keep_what_the_batch_follows():
    def loss_fn(model, data):
        return (model["w"] * global_mean_pool(data.x, data.x_batch)).mean()

    model, batch = {"w": torch.ones(()).double()}, collated(graph, 2, 5, 3, follow_batch=["x"])
    step = fstep.make_step(model, loss_fn, fstep.sgd(), microbatches=2)
    assert_close(step(step.init(), batch)[1]["loss"], loss_fn(model, batch))


@pytest.mark.parametrize("name", ["weight", "edge_index"])
def test_a_batch_that_was_changed_after_collation_is_not_split_by_guess(name):
    batch = collated(graph, 2, 3)
    batch[name] = torch.cat([batch.edge_index, batch.edge_index.flip(0)], 1)
    step = fstep.make_step(GCN().double(), classify, fstep.sgd(), microbatches=2)
    with pytest.raises(ValueError, match=f"'{name}' was set after"):
        step(step.init(), batch)


@pytest.mark.parametrize("make", [graph, hetero_graph])
def test_to_device_moves_a_copy_that_can_still_be_taken_apart(make):
    batch = collated(make, 2, 3)
    moved = fstep.to_device(batch, "meta")
    assert moved.edge_stores[0].edge_index.is_meta
    assert batch.edge_stores[0].edge_index.is_cpu
    assert moved[1].node_stores[0].x.shape == (3, 4)


def test_graphs_come_back_whole_as_outputs(route):
    def loss_fn(model, data):
        return None, {"graphs": fstep.Output(data)}

    model, loader = GCN(), [collated(graph, 2, 3), collated(graph, 4)]
    state = fstep.make_step(model, classify, fstep.sgd()).init()
    found = fstep.evaluate(route(fstep.make_eval_step(model, loss_fn)), state, loader, gather=True)
    for given, back in zip(loader, found["graphs"].tree, strict=True):
        assert_close(back[0].x, given[0].x)
        assert back.name == given.name
