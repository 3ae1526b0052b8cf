"""Other people's models, unedited, from tiny configurations.

Each function gives a model, its loss and a maker of batches. It imports its own library.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Case(NamedTuple):
    model: nn.Module
    loss_fn: Callable[[Any, Any], Tensor]
    make_batch: Callable[[], Any]


_SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TEXT = _SIZES | {"vocab_size": 32, "intermediate_size": 16}
_EXPERTS = _TEXT | {"num_key_value_heads": 2, "num_experts_per_tok": 2}


def _transformer(name: str, make_batch: Callable[[], Any], **options: Any) -> Case:
    import transformers

    kind = getattr(transformers, name)
    return Case(kind(kind.config_class(**options)), lambda m, b: m(**b).loss, make_batch)


def _text() -> dict[str, Tensor]:
    ids = torch.randint(3, 32, (4, 12))
    mask = torch.arange(12) < torch.randint(6, 13, (4, 1))
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def mixtral() -> Case:
    return _transformer("MixtralForCausalLM", _text, num_local_experts=4, **_EXPERTS)


def qwen2_moe() -> Case:
    sizes = {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "num_experts": 4}
    return _transformer("Qwen2MoeForCausalLM", _text, **sizes, **_EXPERTS)


def deberta_v2() -> Case:
    def batch() -> dict[str, Tensor]:
        return _text() | {"labels": torch.randint(3, (4,))}

    options = {"num_labels": 3, "pooler_hidden_size": 16, "relative_attention": True}
    return _transformer("DebertaV2ForSequenceClassification", batch, **options, **_TEXT)


def _wav2vec2(**options: Any) -> Case:
    def batch() -> dict[str, Tensor]:
        is_padding = torch.arange(5) >= torch.randint(2, 6, (4, 1))
        labels = torch.randint(1, 32, (4, 5)).masked_fill(is_padding, -100)
        return {"input_values": torch.randn(4, 400), "labels": labels}

    options |= {"conv_dim": (8, 8), "conv_kernel": (10, 3), "conv_stride": (5, 2)}
    options |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    return _transformer("Wav2Vec2ForCTC", batch, **options, **_TEXT)


def wav2vec2() -> Case:
    """As it comes: SpecAugment draws its masks with NumPy."""
    return _wav2vec2()


def wav2vec2_without_masking() -> Case:
    return _wav2vec2(apply_spec_augment=False, layerdrop=0.0)


def detr() -> Case:
    import transformers

    def batch() -> dict[str, Any]:
        labels = [
            {"class_labels": torch.randint(3, (2,)), "boxes": 0.2 + 0.3 * torch.rand(2, 4)}
            for _ in range(2)
        ]
        return {"pixel_values": torch.rand(2, 3, 32, 32), "labels": labels}

    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic", out_features=["stage1"]
    )
    options = {"backbone_config": backbone, "d_model": 32, "num_queries": 4, "num_labels": 3}
    for part in ("encoder", "decoder"):
        options |= {f"{part}_layers": 1, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 16}
    return _transformer("DetrForObjectDetection", batch, **options)


def dynamic_rope() -> Case:
    """The sequences are longer than the model's own limit, so the frequencies are scaled."""
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    options = {"rope_parameters": rope, "max_position_embeddings": 8}
    return _transformer("LlamaForCausalLM", _text, **options, **_TEXT)


def _opt(layers: int, layerdrop: float) -> Case:
    options = {"vocab_size": 32, "ffn_dim": 16, "word_embed_proj_dim": 16, "layerdrop": layerdrop}
    return _transformer(
        "OPTForCausalLM", _text, **options, **_SIZES | {"num_hidden_layers": layers}
    )


def layer_drop_off() -> Case:
    """As OPT and BART come: each layer draws a number, and compares it with zero."""
    return _opt(2, 0.0)


def layer_drop() -> Case:
    return _opt(6, 0.2)


def _detector(name: str, **options: Any) -> Case:
    from torchvision.models import detection
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    def batch() -> tuple[list[Tensor], list[dict[str, Tensor]]]:
        corners = [16 * torch.rand(2, 2) for _ in range(2)]
        boxes = [torch.cat([corner, corner + 10 + 5 * torch.rand(2, 2)], 1) for corner in corners]
        targets = [{"boxes": each, "labels": torch.randint(1, 3, (2,))} for each in boxes]
        return [torch.rand(3, 32, 32) for _ in targets], targets

    backbone: Any = nn.Sequential(nn.Conv2d(3, 32, 4, 4), nn.ReLU())
    backbone.out_channels = 32
    anchors = AnchorGenerator(((12,),), ((1.0,),))
    options |= {"rpn_anchor_generator" if "RCNN" in name else "anchor_generator": anchors}
    model = getattr(detection, name)(backbone, num_classes=3, min_size=32, max_size=32, **options)
    return Case(model, lambda m, b: sum(m(*b).values()), batch)


def retinanet() -> Case:
    return _detector("RetinaNet")


def fcos() -> Case:
    return _detector("FCOS")


def faster_rcnn() -> Case:
    from torchvision.models.detection.faster_rcnn import TwoMLPHead
    from torchvision.ops import MultiScaleRoIAlign

    pool = MultiScaleRoIAlign(["0"], output_size=2, sampling_ratio=2)
    return _detector("FasterRCNN", box_roi_pool=pool, box_head=TwoMLPHead(32 * 2 * 2, 1024))


def tv_tensors() -> Case:
    from torchvision.tv_tensors import BoundingBoxes, Image

    def batch() -> dict[str, Tensor]:
        boxes = BoundingBoxes(8 * torch.rand(4, 4), format="XYWH", canvas_size=(8, 8))
        return {"image": Image(torch.rand(4, 3, 8, 8)), "boxes": boxes}

    def loss(model: nn.Module, batch: Any) -> Tensor:
        return F.smooth_l1_loss(
            model(batch["image"]), batch["boxes"] / batch["boxes"].canvas_size[0]
        )

    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 4))
    return Case(model, loss, batch)


def _mlp(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, outputs))


def _points() -> Tensor:
    return torch.randn(16, 2)


def _neural_ode(**options: Any) -> Case:
    from torchdiffeq import odeint

    times = torch.linspace(0, 1, 3)

    def loss(model: nn.Module, start: Tensor) -> Tensor:
        return odeint(lambda t, y: model(y), start, times, **options).square().mean()

    return Case(_mlp(2), loss, _points)


def ode_rk4() -> Case:
    return _neural_ode(method="rk4")


def ode_euler_with_step_size() -> Case:
    return _neural_ode(method="euler", options={"step_size": 0.2})


def ode_dopri5() -> Case:
    """An adaptive solver."""
    return _neural_ode(method="dopri5", rtol=1e-4, atol=1e-5)


def cond() -> Case:
    def loss(model: nn.Module, x: Tensor) -> Tensor:
        return torch.cond(x.mean() > 0, model, lambda x: model(-x).sin(), (x,)).square().mean()

    return Case(_mlp(2), loss, _points)


def hessian() -> Case:
    """Poisson's equation, as in a physics-informed network."""

    def loss(model: nn.Module, x: Tensor) -> Tensor:
        hessians = torch.vmap(torch.func.hessian(lambda point: model(point).squeeze()))(x)
        return (hessians.diagonal(dim1=1, dim2=2).sum(1) - x.sin().prod(1)).square().mean()

    return Case(_mlp(1), loss, _points)


ARCHITECTURES = {
    case.__name__: case
    for case in (
        *(mixtral, qwen2_moe, deberta_v2, wav2vec2, wav2vec2_without_masking, detr, dynamic_rope),
        *(layer_drop_off, layer_drop, retinanet, fcos, faster_rcnn, tv_tensors),
        *(ode_rk4, ode_euler_with_step_size, ode_dopri5, cond, hessian),
    )
}


def rung_of(step: Any) -> str:
    """How a compiled step takes its gradients: "graph", "Dynamo" or "eager"."""
    rungs = {row.stage: row.rung for row in step.report().rows}
    return rungs.get("grad", rungs["step"])
