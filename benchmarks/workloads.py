"""The models and batches that are timed."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import everyday
from fstep.demo.model import Transformer

Batch = tuple[Tensor, Tensor]

BATCHES = 4
FINE_TUNING_RATE = 2e-5
CONVOLUTIONAL = ("conv", "resnet-50", "resnet-50-b64")
FROM_TRANSFORMERS = ("distilgpt2", "resnet-50", "bert", "bert-lengths", "llama")
STREAMS = ("bert-lengths", "small-sizes", "gcn")
FOR_A_GPU = ("gpt2-124m", "resnet-50-b64")
NOT_IN_JAX = (*FOR_A_GPU, "bert", "bert-lengths", "lstm", "gcn", "llama")


def loss_fn(model: Callable[[Tensor], Tensor], batch: Batch) -> Tensor:
    inputs, targets = batch
    return F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())


@dataclass(frozen=True)
class Workload:
    """A loop cycles through the batches. Those of a stream differ in shape."""

    model: nn.Module
    batches: list[Any]
    lr: float = 1e-3
    precision: str | None = None
    microbatches: int = 1
    loss_fn: Callable[[Any, Any], Tensor] = loss_fn
    is_stream: bool = False

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def period(self) -> int:
        """The steps after which every shape has come once."""
        return len(self.batches) if self.is_stream else 1


def mlp(*widths: int) -> Workload:
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]
    return Workload(nn.Sequential(*layers[:-1]), _labelled((32, widths[0]), widths[-1]))


def gpt(batch: int = 8) -> Workload:
    return Workload(Transformer(layers=4, width=128, heads=4, context=64), _tokens(256, batch))


def conv() -> Workload:
    layers: list[nn.Module] = []
    for index, (a, b) in enumerate(pairwise((3, 16, 32, 32, 64, 64))):
        convolution = nn.Conv2d(a, b, 3, stride=1 + index % 2, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(b), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    return Workload(model, _labelled((32, 3, 32, 32), 10))


def bert(lengths: Sequence[int] = (64,) * BATCHES) -> Workload:
    batches = [everyday.padded_sentences(16, length) for length in everyday.shuffled(lengths)]
    is_stream = len(set(lengths)) > 1
    return Workload(everyday.bert(), batches, loss_fn=everyday.own_loss, is_stream=is_stream)


def small_sizes() -> Workload:
    batches = [everyday.clusters(size, 64) for size in everyday.shuffled(range(4, 64))]
    return replace(WORKLOADS["small"](), batches=batches, is_stream=True)


def lstm() -> Workload:
    return Workload(everyday.Tagger(), [everyday.tagged_words(32, 60) for _ in range(BATCHES)])


def gcn() -> Workload:
    model, batches = everyday.GraphClassifier(), everyday.molecules(40, 32)
    return Workload(model, batches, loss_fn=everyday.graph_loss, is_stream=True)


def llama() -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=256, num_hidden_layers=20, use_cache=False, **sizes)
    return Workload(Logits(LlamaForCausalLM(config)), _tokens(config.vocab_size, 4, 32))


def distilgpt2() -> Workload:
    from transformers import AutoModelForCausalLM

    # Each loop draws differently, so with dropout their losses could not be compared.
    model = AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, use_cache=False
    )
    return Workload(Logits(model), _tokens(model.config.vocab_size, 2), FINE_TUNING_RATE)


def resnet50() -> Workload:
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return Workload(Logits(model), _labelled((4, 3, 224, 224), 1000), FINE_TUNING_RATE)


def gpt2_from_scratch() -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, use_cache=False)
    return Workload(Logits(GPT2LMHeadModel(config)), _tokens(config.vocab_size, 8, 1024), 1e-4)


def resnet50_from_scratch() -> Workload:
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig(num_labels=1000))
    return Workload(Logits(model), _labelled((64, 3, 224, 224), 1000), 1e-4)


class Logits(nn.Module):
    """A Hugging Face model in training mode, from a tensor to a tensor."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).train()  # Loaded weights may be pages of their file.

    def forward(self, inputs: Tensor) -> Tensor:
        return self.model(inputs).logits


def _labelled(shape: tuple[int, ...], classes: int) -> list[Batch]:
    return [(torch.randn(shape), torch.randint(classes, shape[:1])) for _ in range(BATCHES)]


def _tokens(vocabulary: int, batch: int, length: int = 64) -> list[Batch]:
    draw = partial(torch.randint, vocabulary, (batch, length))
    return [(draw(), draw()) for _ in range(BATCHES)]


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "small": partial(mlp, 64, 128, 128, 10),
    "deep": partial(mlp, *[64] * 25, 10),
    "wide": partial(mlp, 1024, 2048, 2048, 2048, 10),
    "gpt": gpt,
    "conv": conv,
    "bert": bert,
    "bert-lengths": partial(bert, range(16, 112, 8)),
    "small-sizes": small_sizes,
    "lstm": lstm,
    "gcn": gcn,
    "llama": llama,
    "distilgpt2": distilgpt2,
    "resnet-50": resnet50,
    "gpt2-124m": gpt2_from_scratch,
    "resnet-50-b64": resnet50_from_scratch,
}
