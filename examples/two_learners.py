"""A selector learns by REINFORCE which pixels a predictor needs: 95% right from a sixth of them.

    python examples/two_learners.py

A frozen teacher gives the targets. The predictor first warms up on random pixels, and then both
learn together, over the same state. The answers go to predictions.json and predictions.html.
"""

import argparse
import base64
import html
import io
import json
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import fstep

SHARE, SURE = 1 / 6, 0.5
Callback = Callable[[fstep.TrainState, Any], None]


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    layers = nn.Linear(inputs, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU()
    return nn.Sequential(*layers, nn.Linear(128, outputs))


def make_models(teacher: nn.Module) -> nn.ModuleDict:
    selector = mlp(64, 64)
    nn.init.constant_(selector[-1].bias, torch.tensor(SHARE).logit().item())
    teacher = teacher.eval().requires_grad_(False)
    return nn.ModuleDict({"teacher": teacher, "selector": selector, "predictor": mlp(64, 10)})


def loss_fn(models: Any, batch: Any) -> Any:
    pixels, labels = batch
    targets = models.teacher(pixels).softmax(-1)
    counts = targets.amax(-1) > SURE  # Where the teacher is never sure, the loss is a constant.

    # Several masks an image, so that each is judged against the others.
    odds = models.selector(pixels)
    masks = torch.bernoulli(odds.sigmoid().detach().expand(8, -1, -1))
    logits = models.predictor(masks * (pixels + 1))
    errors = -(targets * logits.log_softmax(-1)).sum(-1)
    surprise = F.binary_cross_entropy_with_logits(odds.expand_as(masks), masks, reduction="none")
    reinforce = ((errors.mean(0) - errors).detach() * surprise.sum(-1)).mean(0)
    excess = 20 * (odds.sigmoid().mean(-1) - SHARE).relu()

    def mean(values: Tensor) -> fstep.Mean:
        return fstep.Mean(total=values.where(counts, 0).sum(), count=counts.sum())

    # Each monitor has its own weight: all images, those of one class, or all pixels.
    return {"predictor": mean(errors.mean(0)), "selector": mean(reinforce + excess)}, {
        "accuracy": fstep.metrics.accuracy(logits[0], labels),
        "top2": fstep.metrics.accuracy(logits[0], labels, k=2),
        "recall_of_8": fstep.metrics.accuracy(logits[0], labels, mask=labels == 8),
        "selected": fstep.Mean(total=masks.sum(), count=masks.numel()),
        "decided": fstep.metrics.saturation(odds),
        "answers": fstep.Output({"mask": masks[0], "answer": logits[0].argmax(-1)}),
    }


def make_phases(models: nn.ModuleDict) -> dict[str, Any]:
    """The predictor's optimizer has the same name in both, so the second takes its state over."""

    def step(*, freeze: tuple[str, ...] = (), **learners: tuple[float, float]) -> Any:
        groups = {
            name: (f"{name}.*", fstep.chain(fstep.clip_by_global_norm(limit), fstep.adam(rate)))
            for name, (limit, rate) in learners.items()
        }
        has_examples = fstep.when(lambda flow: flow.count > 0, fstep.partition(**groups))
        transform = fstep.chain(fstep.skip_above_norm(4.0, name="too_steep"), has_examples)
        eager = fstep.make_step(models, loss_fn, transform, freeze=freeze)
        return fstep.compile(eager, donate=True)

    return {
        "warm-up": step(predictor=(1.0, 3e-3), freeze=("selector.*",)),
        "joint": step(predictor=(1.0, 1e-3), selector=(0.5, 1e-3)),
    }


class LossOutput:
    """A callback that logs a row every so many steps, with the count of skipped ones."""

    def __init__(self, log: fstep.Logger, every: int) -> None:
        self.log, self.every, self.meter = log, every, fstep.Meter()

    def __call__(self, state: fstep.TrainState, metrics: Any) -> None:
        self.meter.add(metrics)
        if int(state.step) % self.every == 0:
            shown = "loss/predictor", "accuracy", "recall_of_8", "selected", "skipped/too_steep"
            values = self.meter.read()
            self.log.log({name: values[name] for name in shown}, step=state.step)
            self.meter.reset()


def train(
    step: Any,
    state: fstep.TrainState,
    batches: Iterable[Any],
    *,
    before: Iterable[Callback] = (),
    after: Iterable[Callback] = (),
) -> fstep.TrainState:
    """Callbacks get the state and the batch `before` a step, and the results `after` it."""
    for batch in batches:
        for callback in before:
            callback(state, batch)
        state, metrics = step(state, batch)
        for callback in after:
            callback(state, metrics)
    return state


def write_page(
    path: Path, about: str, rows: list[dict[str, Any]], pictures: Iterable[Tensor]
) -> None:
    def figure(row: dict[str, Any], picture: Tensor) -> str:
        Image.fromarray((picture * 255).byte().numpy()).save(png := io.BytesIO(), "png")
        source = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
        caption = html.escape(f"{row['label']}: {row['answer']}")
        return f'<figure><img src="{source}" alt=""><figcaption>{caption}</figcaption></figure>'

    style = "figure {display: inline-block} img {width: 96px; image-rendering: pixelated}"
    head = f'<!doctype html><meta charset="utf-8"><title>Predictions</title><style>{style}</style>'
    figures = "\n".join(map(figure, rows, pictures))
    path.write_text(f"{head}\n{figures}\n<pre>{html.escape(about)}</pre>\n", encoding="utf-8")


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=5000, help="a fifth of them warm up")
    parser.add_argument("--names", nargs=10, default=list("0123456789"), help="of the classes")
    parser.add_argument("--out", type=Path, default=Path("runs/two_learners"))
    options = parser.parse_args(arguments)

    device, data = "cuda" if torch.cuda.is_available() else "cpu", load_digits()
    pixels, labels = torch.tensor(data.data / 16).float(), torch.tensor(data.target)
    is_held = torch.arange(len(labels)) % 5 == 0
    training, held_out = (pixels[~is_held], labels[~is_held]), (pixels[is_held], labels[is_held])
    seconds: Counter[str] = Counter()

    def batches(start: Any, stop: int) -> Iterable[Any]:
        loader = fstep.StepLoader(
            TensorDataset(*training), 64, drop_last=True, start=start, stop=stop
        )
        return (fstep.to_device(batch, device) for batch in loader)

    @contextmanager
    def timed(phase: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        seconds[phase] += time.perf_counter() - began

    torch.manual_seed(0)
    with timed("teacher"):
        teacher = mlp(64, 10).to(device)
        step = fstep.make_step(
            teacher, lambda m, b: F.cross_entropy(m(b[0]), b[1]), fstep.adam(3e-3)
        )
        teacher.load_state_dict(
            fstep.state_dict(teacher, train(step, step.init(), batches(0, 400)))
        )

    models, state = make_models(teacher).to(device), None
    with fstep.ConsoleLogger() as log:
        before = [lambda state, batch: log.progress(int(state.step), total=options.steps)]
        after = [LossOutput(log, every=250)]
        ends = options.steps // 5, options.steps
        for (phase, step), end in zip(make_phases(models).items(), ends, strict=True):
            with timed(phase):
                state = step.init(state=state)
                state = train(step, state, batches(state.step, end), before=before, after=after)
        with timed("evaluation"):
            eval_step, whole = (
                fstep.make_eval_step(models, loss_fn),
                fstep.to_device(held_out, device),
            )
            scores = fstep.evaluate(eval_step, state, [whole], gather=True)
        answers = scores.pop("answers").tree
        scores["skipped"] = int(state.step) - int(state.applied)
        log.log({"held_out": scores, "seconds": seconds}, step=state.step)

    pairs = zip(held_out[1].tolist(), answers["answer"].tolist(), strict=True)
    rows = [{"label": options.names[label], "answer": options.names[own]} for label, own in pairs]
    grey, chosen = held_out[0].view(-1, 8, 8), answers["mask"].view(-1, 8, 8)
    pictures = torch.stack(
        [grey.maximum(0.7 * chosen), grey * (1 - chosen), grey * (1 - chosen)], -1
    )
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "predictions.json").write_text(json.dumps(rows, indent=1))
    write_page(options.out / "predictions.html", data.DESCR, rows, pictures)
    return scores


if __name__ == "__main__":
    main()
