"""Models and batches of everyday work, with dropout, masks, recurrence and shapes that change.

Their labels follow from their inputs. So a loop's loss falls by far more than it varies from batch
to batch or from draw to draw, and the check of the losses can tell a loop that trains otherwise.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCABULARY, CLASSES = 2000, 10


def bert() -> nn.Module:
    from transformers import BertConfig, BertForTokenClassification

    config = BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        num_hidden_layers=4,
        num_attention_heads=4,
        intermediate_size=512,
        max_position_embeddings=128,
        num_labels=CLASSES,
    )
    return BertForTokenClassification(config)


def own_loss(model: Callable[..., Any], batch: dict[str, Tensor]) -> Tensor:
    return model(**batch).loss


def padded_sentences(batch: int, length: int) -> dict[str, Tensor]:
    """As a tokenizer gives them: the first fills its row, and the others at least half."""
    words, tags = tagged_words(batch, length)
    lengths = torch.randint(length // 2, length + 1, (batch, 1))
    lengths[0] = length
    mask = torch.arange(length) < lengths
    labels = tags.masked_fill(~mask, -100)
    return {"input_ids": words * mask, "attention_mask": mask.long(), "labels": labels}


def tagged_words(batch: int, length: int) -> tuple[Tensor, Tensor]:
    """Words by Zipf's law, each with a tag of its own."""
    frequencies = 1 / torch.arange(1.0, VOCABULARY + 1)
    words = torch.multinomial(frequencies, batch * length, replacement=True).view(batch, length)
    return words, words % CLASSES


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, 64)
        self.lstm = nn.LSTM(64, 128, batch_first=True)
        self.head = nn.Linear(128, CLASSES)

    def forward(self, words: Tensor) -> Tensor:
        return self.head(self.lstm(self.words(words))[0])


def clusters(batch: int, width: int) -> tuple[Tensor, Tensor]:
    """Noisy points, each of which stands out in the feature of its class."""
    labels = torch.randint(CLASSES, (batch,))
    return torch.randn(batch, width) + 3 * F.one_hot(labels, width), labels


class GraphClassifier(nn.Module):
    """The GCN of torch_geometric's tutorial. It takes tensors, which suits `torch.compile` best."""

    def __init__(self, features: int = 16, width: int = 64) -> None:
        from torch_geometric.nn import GCNConv, global_mean_pool

        super().__init__()
        self.layers = nn.ModuleList(GCNConv(size, width) for size in (features, width, width))
        self.pool, self.head = global_mean_pool, nn.Linear(width, CLASSES)

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, edge_index).relu()
        return self.head(self.pool(x, batch))


def graph_loss(model: Callable[..., Tensor], graphs: Any) -> Tensor:
    return F.cross_entropy(model(graphs.x, graphs.edge_index, graphs.batch), graphs.y)


def molecules(batches: int, batch: int, features: int = 16) -> list[Any]:
    """A loader's batches of graphs, each a random tree of 10 to 30 nodes."""
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader

    graphs = []
    for nodes in torch.randint(10, 31, (batches * batch,)).tolist():
        children, label = torch.arange(1, nodes), torch.randint(CLASSES, (1,))
        edges = torch.stack([children, (torch.rand(nodes - 1) * children).long()])
        x = torch.randn(nodes, features) + 3 * F.one_hot(label, features)
        graphs.append(Data(x, torch.cat([edges, edges.flip(0)], 1), y=label))
    return list(DataLoader(graphs, batch))


def shuffled(sizes: Sequence[int]) -> list[int]:
    return [sizes[index] for index in torch.randperm(len(sizes))]
