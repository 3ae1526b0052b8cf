"""A vocabulary projection and its cross-entropy, by chunks, against plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fstep
from fstep.compiler.passes.logits import chunks
from fstep.compiler.passes.nodes import hint_of, tensors_of
from tests.compiler.graphs import count, interpreted_graphs
from tests.support import assert_close, assert_matches, torch_train, train

CLASSES, WIDTH = 37, 8


@pytest.fixture
def small_chunks(monkeypatch):
    """Chunks of 4 rows, for a vocabulary of 37."""
    sizes = {"FEWEST_CLASSES": CLASSES, "FEWEST_ENTRIES": 1, "CHUNK_ON_CPU": 1, "FEWEST_ROWS": 4}
    for name, size in sizes.items():
        monkeypatch.setattr(chunks, name, size)


class Tied(nn.Module):
    def __init__(self, classes=CLASSES):
        super().__init__()
        self.words, self.head = nn.Embedding(classes, WIDTH), nn.Linear(WIDTH, classes)
        self.head.weight = self.words.weight

    def forward(self, tokens):
        return self.head(self.words(tokens).tanh())


def batch_of(rows=3, length=7):
    tokens = torch.randint(CLASSES, (rows, length))
    return {"input_ids": tokens, "labels": tokens.roll(1, 0).masked_fill(tokens % 4 == 0, -100)}


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, CLASSES), labels.reshape(-1), **options)


def with_z_loss(logits, labels):
    return entropy(logits, labels) + 0.1 * logits.logsumexp(-1).square().mean()


def written(logits, labels):
    logits[..., 0] += 1
    return entropy(logits, labels)


def hooked(logits, labels):
    logits.register_hook(lambda grad: grad - grad.mean(0))
    return entropy(logits, labels)


def padded_and_hooked(logits, labels):
    logits.register_hook(lambda grad: grad + 0.01)
    return entropy(logits[:, :-1], labels[:, 1:])


WEIGHTS = torch.linspace(0.5, 2, CLASSES, dtype=torch.float64)
# A loss of logits and labels, and the loops that it takes.
LOSSES = {
    "mean": (entropy, 1),
    "sum": (lambda x, y: entropy(x, y, reduction="sum") / (y >= 0).sum(), 1),
    "none": (lambda x, y: (entropy(x, y, reduction="none") * (y.flatten() % 3)).mean(), 1),
    "smoothed": (lambda x, y: entropy(x, y, label_smoothing=0.1), 1),
    "weighted": (lambda x, y: entropy(x, y, weight=WEIGHTS), 1),
    "other_ignored": (lambda x, y: entropy(x, y.clamp_min(0), ignore_index=0), 1),
    "shifted": (lambda x, y: entropy(x[..., :-1, :].contiguous(), y[..., 1:]), 1),
    "sliced": (lambda x, y: entropy(x[:, :-1], y[:, 1:]), 1),
    "capped_and_shifted": (lambda x, y: entropy(((x / 3).tanh() * 3)[1:, :-1], y[1:, 1:]), 1),
    "transposed": (lambda x, y: F.cross_entropy(x[:, :-1].transpose(1, 2), y[:, 1:]), 1),
    "permuted": (lambda x, y: F.cross_entropy(x.permute(0, 2, 1), y, reduction="none")[1].sum(), 1),
    "accuracy": (lambda x, y: entropy(x, y) + (x.argmax(-1) == y).double().mean(), 1),
    "squared": (lambda x, y: entropy(x, y).square(), 2),
    "z_loss": (with_z_loss, 2),
    "all_logits": (lambda x, y: entropy(x, y) + x.std(), 0),
    "rows_left_out": (lambda x, y: entropy(x[:, :-1], y[:, 1:]) + x.amax(-1).mean(), 0),
    "written": (written, 0),
    "hooked": (hooked, 0),
    "padded_and_hooked": (padded_and_hooked, 0),
}


def compiled_against_torch(model, loss, data, tolerance=1e-9, **options):
    """The last graph that has served. The new weights must be those of plain PyTorch."""
    reference = torch_train(model, loss, data, lambda m: torch.optim.SGD(m.parameters(), 0.5))
    with interpreted_graphs() as graphs:
        step = fstep.make_step(model, loss, fstep.sgd(0.5))
        state = train(fstep.compile(step, fullgraph=True, verify=False, **options), data)
    assert_matches(model, state, reference, tolerance)
    return graphs[-1]


def holds_logits(graph):
    values = [x for node in graph.nodes for x in tensors_of(node) if x.ndim > 1]
    rows = [
        hint_of(x.numel()) // CLASSES for x in values if x.shape[-1] == CLASSES and x.stride(-1)
    ]
    return any(count > 2 * WIDTH for count in rows)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_equals_plain_torch(name):
    function, loops = LOSSES[name]
    graph = compiled_against_torch(
        Tied().double(), lambda m, b: function(m(b["input_ids"]), b["labels"]), [batch_of()] * 2
    )
    assert count(graph, "by_chunks") == loops
    assert holds_logits(graph) == (loops == 0)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("name", ["smoothed", "shifted", "sliced", "transposed"])
def test_one_graph_serves_all_shapes(name):
    def loss(model, batch):
        return LOSSES[name][0](model(batch["input_ids"]), batch["labels"])

    data = [batch_of(3, 7), batch_of(4, 9), batch_of(2, 3), batch_of(5, 11)]
    graph = compiled_against_torch(Tied().double(), loss, data)
    assert (count(graph, "by_chunks"), holds_logits(graph)) == (1, False)


@pytest.mark.usefixtures("small_chunks")
def test_a_checkpoint_around_the_whole_loss():
    def loss(model, batch):
        def inner(tokens):
            return entropy(model(tokens), batch["labels"])

        return checkpoint(inner, batch["input_ids"], use_reentrant=False)

    assert not holds_logits(compiled_against_torch(Tied().double(), loss, [batch_of()]))


@pytest.mark.usefixtures("small_chunks")
def test_evaluation_and_a_loss_that_counts_its_tokens():
    def loss(model, batch):
        labels = batch["labels"]
        return fstep.Mean(entropy(model(batch["input_ids"]), labels), (labels >= 0).sum())

    model, batch = Tied().double(), batch_of(6)
    step = fstep.make_step(model, loss, fstep.sgd(0.5), microbatches=2)
    evaluate = fstep.make_eval_step(model, loss)
    with interpreted_graphs() as graphs:
        state = train(fstep.compile(step, fullgraph=True), [batch])
        assert_close(fstep.compile(evaluate, fullgraph=True)(state, batch), evaluate(state, batch))
    assert_close(state, train(step, [batch]))
    assert [count(graph, "by_chunks") for graph in graphs] == [1, 0, 1]


def transformer(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": CLASSES, "hidden_size": WIDTH, "intermediate_size": 16}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "use_cache": False}
    sizes |= {"bos_token_id": 0, "eos_token_id": 0}
    sizes |= {"num_key_value_heads": 2, "head_dim": 4} if name == "Gemma2ForCausalLM" else {}
    kind = getattr(transformers, name)
    return kind(kind.config_class(**sizes))


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LlamaForCausalLM", {"num_items_in_batch": 11}),
        ("GPT2LMHeadModel", {}),
        ("Gemma2ForCausalLM", {}),
        ("BertForMaskedLM", {}),
    ],
)
def test_unedited_transformers(name, options):
    model = transformer(name)
    graph = compiled_against_torch(model, lambda m, b: m(**b, **options).loss, [batch_of()], 1e-5)
    assert (count(graph, "by_chunks"), holds_logits(graph)) == (1, False)


@pytest.mark.usefixtures("small_chunks")
def test_with_token_loss_and_remat():
    options = {"remat": "model.layers.*", "microbatches": 2}
    model, data = transformer("LlamaForCausalLM"), [batch_of(6)]
    step = fstep.make_step(model, fstep.token_loss, fstep.sgd(0.5), **options)
    with interpreted_graphs() as graphs:
        state = train(fstep.compile(step, fullgraph=True, verify=False), data)
    assert_close(state.params, train(step, data).params, 1e-5)
    assert [count(graphs[0], name) for name in ("by_chunks", "silu")] == [1, 2]
    assert not holds_logits(graphs[0])


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_under_autocast(precision):
    def loss(model, batch):
        return entropy(model(batch["input_ids"]).float(), batch["labels"])

    step, data = (
        fstep.make_step(Tied(), loss, fstep.sgd(0.1), precision=precision),
        [batch_of()] * 4,
    )
    with interpreted_graphs() as graphs:
        state = train(fstep.compile(step, fullgraph=True), data)
    assert_close(state.params, train(step, data).params, 5e-3)
    assert (count(graphs[-1], "by_chunks"), holds_logits(graphs[-1])) == (1, False)


@pytest.mark.usefixtures("small_chunks")
def test_logits_that_are_returned_are_whole_and_a_bad_label_raises():
    def returning(model, batch):
        logits = model(batch["input_ids"])
        return entropy(logits, batch["labels"]), {"logits": fstep.Output(logits)}

    model, batch = Tied(), batch_of()
    with interpreted_graphs() as graphs:
        step = fstep.compile(fstep.make_step(model, returning, fstep.sgd(0.1)), fullgraph=True)
        _, metrics = step(step.init(), batch)
        torch.testing.assert_close(metrics["logits"].tree, model(batch["input_ids"]))
        step = step.replace(loss_fn=lambda *args: returning(*args)[0])
        state, _ = step(step.init(), batch)
        with pytest.raises(IndexError, match="out of bounds"):
            step(state, batch | {"labels": torch.full((3, 7), CLASSES)})
    assert [count(graph, "by_chunks") for graph in graphs] == [0, 1]


def test_only_large_logits_are_chunked_and_the_replay_runs_them():
    def loss(model, tokens):
        return F.cross_entropy(model(tokens), tokens.roll(1))

    def loops(classes, rows, **options):
        with interpreted_graphs() as graphs:
            step = fstep.make_step(Tied(classes), loss, fstep.sgd(0.1))
            train(fstep.compile(step, verify=False, **options), [torch.randint(classes, (rows,))])
        return count(graphs[0], "by_chunks")

    assert (loops(4096, 64), loops(1024, 8192), loops(8192, 1024, without="logits")) == (0, 0, 0)
    model, data = Tied(8192), [torch.randint(8192, (4000,))]
    step = fstep.compile(fstep.make_step(model, loss, fstep.sgd(0.5)), verify=False, donate=True)
    reference = torch_train(model, loss, data, lambda m: torch.optim.SGD(m.parameters(), 0.5))
    assert_matches(model, train(step, data), reference, 1e-5)
    (row,) = step.report().rows
    assert row.backend == "CPU replay"
    assert row.peak < 4000 * 8192 * 4 / 4
