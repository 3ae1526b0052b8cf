"""Find the digits on canvases of different sizes, in fp16. It reaches a held-out mAP of 0.95.

    python examples/detection.py
    torchrun --nproc-per-node 2 examples/detection.py

A batch is a list of images and a list of targets with NumPy boxes. The score is that of the whole
data set, from predictions that are gathered over batches and ranks, in training too.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

import fstep

SIDE, STRIDE, CLASSES, MOST_FOUND = 8, 4, 10, 6
Target = dict[str, np.ndarray]


class Canvases:
    """One to three digits a canvas, placed anew at every step. `StepLoader` seeds NumPy."""

    def __init__(self, *, held_out: bool) -> None:
        data = load_digits()
        chosen = (np.arange(len(data.target)) % 5 == 0) == held_out
        self.digits, self.labels = data.images[chosen] / 16, data.target[chosen]

    def __len__(self) -> int:
        return len(self.digits)

    def __getitem__(self, index: int) -> tuple[Tensor, Target]:
        canvas = np.zeros(np.random.randint(14, 25, 2), np.float32)
        boxes, labels = [], []
        for digit in [index, *np.random.randint(len(self), size=2)]:
            top, left = (np.random.randint(size - SIDE + 1) for size in canvas.shape)
            if all(max(abs(left - box[0]), abs(top - box[1])) >= SIDE for box in boxes):
                canvas[top : top + SIDE, left : left + SIDE] = self.digits[digit]
                boxes.append([left, top, left + SIDE, top + SIDE])
                labels.append(self.labels[digit])
        target = {"boxes": np.array(boxes, np.float32), "labels": np.array(labels)}
        return torch.from_numpy(canvas)[None], target


def collate(examples: list[tuple[Tensor, Target]]) -> dict[str, Any]:
    return {"images": [image for image, _ in examples], "targets": [own for _, own in examples]}


class Detector(nn.Module):
    """Each cell of a grid says which digit, if any, has its centre there, and gives its box."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs, size, stride in [(1, 16, 4, 2), (16, 32, 4, 2), (32, 64, 3, 1)]:
            convolution = nn.Conv2d(inputs, outputs, size, stride, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Conv2d(64, CLASSES + 1 + 4, 1))

    def forward(self, images: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Logits and boxes, each with the shape (images, rows, columns, ...)."""
        height, width = (max(image.shape[dim] for image in images) for dim in (1, 2))
        padded = [F.pad(x, (0, width - x.shape[2], 0, height - x.shape[1])) for x in images]
        cells = self.layers(torch.stack(padded)).permute(0, 2, 3, 1).float()
        rows, columns = (torch.arange(n, device=cells.device) for n in cells.shape[1:3])
        corners = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).repeat(1, 1, 2)
        return cells[..., :-4], STRIDE * (corners + cells[..., -4:])


def loss_fn(model: Detector, batch: dict[str, Any]) -> Any:
    logits, boxes = model(batch["images"])
    classes = torch.full(logits.shape[:3], CLASSES, device=logits.device)
    wanted = torch.zeros_like(boxes)
    for index, target in enumerate(batch["targets"]):
        true = torch.as_tensor(target["boxes"], device=logits.device)
        columns, rows = ((true[:, :2] + true[:, 2:] - 1) / 2 // STRIDE).long().T
        classes[index, rows, columns] = torch.as_tensor(target["labels"], device=logits.device)
        wanted[index, rows, columns] = true

    has_digit = classes != CLASSES
    by_class = F.cross_entropy(logits.movedim(-1, 1), classes, reduction="sum")
    by_box = (boxes - wanted).abs().mean(-1).where(has_digit, 0).sum()
    totals = {"class": by_class, "box": by_box, "loss": by_class + 0.5 * by_box}
    losses = {name: fstep.Mean(total, has_digit.sum()) for name, total in totals.items()}
    found = zip(predictions(logits.detach(), boxes.detach()), batch["targets"], strict=True)
    return losses, {"found": fstep.Output(list(found))}


def predictions(logits: Tensor, boxes: Tensor) -> list[dict[str, Tensor]]:
    """The cells that are surer than their neighbours."""
    scores, labels = logits.softmax(-1)[..., :CLASSES].max(-1)
    scores = scores * (scores == F.max_pool2d(scores, 3, 1, 1))
    scores, cells = scores.flatten(1).topk(MOST_FOUND)
    labels, boxes = labels.flatten(1).gather(1, cells), boxes.flatten(1, 2)
    return [
        {"scores": scores[i], "labels": labels[i], "boxes": boxes[i, cells[i]]}
        for i in range(len(cells))
    ]


def mean_average_precision(found: list[tuple[dict[str, Any], Target]]) -> float:
    """Over the classes, of boxes whose intersection with a true one is half of their union."""
    guesses, counts = [], np.zeros(CLASSES)
    for predicted, target in found:
        true, labels = np.asarray(target["boxes"]), np.asarray(target["labels"])
        counts += np.bincount(labels, minlength=CLASSES)
        is_free = np.ones(len(true), bool)
        for score, label, box in zip(*map(np.asarray, predicted.values()), strict=True):
            sides = np.minimum(box[2:], true[:, 2:]) - np.maximum(box[:2], true[:, :2])
            shared = sides.clip(0).prod(1)
            union = (box[2:] - box[:2]).clip(0).prod() + SIDE**2 - shared
            is_hit = is_free & (labels == label) & (2 * shared >= union)
            is_free &= ~is_hit
            guesses.append((score, label, is_hit.any()))
    _, labels, hits = map(np.array, zip(*sorted(guesses, key=lambda own: -own[0]), strict=True))
    by_class = [(hits[labels == label], counts[label]) for label in np.flatnonzero(counts)]
    areas = [(own.cumsum() / np.arange(1, len(own) + 1))[own].sum() / n for own, n in by_class]
    return float(np.mean(areas))


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--eager", action="store_true", help="do not compile")
    parser.add_argument("--out", type=Path, default=Path("runs/detection"))
    options = parser.parse_args(arguments)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    ranks = int(os.getenv("WORLD_SIZE", "1"))
    mesh = dist.init_device_mesh(device, (ranks,)) if ranks > 1 else None
    loader = fstep.StepLoader(Canvases(held_out=False), 16, drop_last=True, collate_fn=collate)
    validation = fstep.StepLoader(Canvases(held_out=True), 64, shuffle=False, collate_fn=collate)
    steps = options.epochs * loader.steps_per_epoch

    torch.manual_seed(0)
    model = Detector().to(device)
    rate = fstep.warmup_cosine(1e-2, warmup_steps=steps // 20, total_steps=steps)
    transform = fstep.chain(fstep.clip_by_global_norm(5.0), fstep.adamw(rate, weight_decay=0.05))
    train_step = fstep.make_step(model, loss_fn, transform, precision="fp16", mesh=mesh)
    if not options.eager:
        train_step = fstep.compile(train_step, donate=True)
    eval_step = fstep.make_eval_step(model, loss_fn, precision="fp16", mesh=mesh)
    state, meter, found, scores = train_step.init(), fstep.Meter(), [], {}

    with fstep.Loggers(fstep.ConsoleLogger(), fstep.TensorBoardLogger(options.out)) as log:
        for n, batch in enumerate(fstep.Feed(loader, state, epochs=options.epochs), 1):
            state, metrics = train_step(state, batch)
            meter.add(metrics)
            found.append(metrics["found"])
            log.progress(n, total=steps)
            if n % loader.steps_per_epoch:
                continue
            seen = fstep.gather(fstep.Output.join(found)).tree
            log.log({**meter.read(), "mAP": mean_average_precision(seen)}, step=n)
            held_out = fstep.prefetch(validation, device)
            scores = fstep.evaluate(eval_step, state, held_out, gather=True)
            scores["mAP"] = mean_average_precision(scores.pop("found").tree)
            histograms = fstep.tree.map(fstep.Histogram, state.params)
            log.log({"eval": scores, "weights": histograms}, step=n)
            meter.reset()
            found.clear()
    if mesh is not None:
        dist.destroy_process_group()
    return scores


if __name__ == "__main__":
    main()
