"""Train a small byte-level transformer on Python's manual, or on a text of your own."""

import argparse
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import fstep
from fstep.demo import text
from fstep.demo.model import Transformer

CONTEXT, ROWS, EVALUATE_EVERY = 64, 16, 250


def loss_fn(model: nn.Module, tokens: Tensor) -> Tensor:
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def main(options: argparse.Namespace) -> None:
    train_text, held_out = text.split(text.read_text(options.text))
    windows = text.all_windows(held_out, context=CONTEXT)
    # A short text would only be learnt by heart.
    steps = options.steps or max(40, min(1200, 12 * len(train_text) // (ROWS * CONTEXT)))
    device = "cuda" if torch.cuda.is_available() else "cpu"

    torch.manual_seed(0)
    model = Transformer(layers=2, width=128, heads=4, context=CONTEXT).to(device)
    rate = fstep.warmup_cosine(5e-3, warmup_steps=steps // 20, total_steps=steps, final=5e-4)
    transform = fstep.chain(
        fstep.skip_nonfinite(),
        fstep.clip_by_global_norm(1.0),
        fstep.adamw(rate, betas=(0.9, 0.99), weight_decay=0.1),
        fstep.ema(0.99, warmup=True),
    )
    step = fstep.make_step(model, loss_fn, transform)
    train_step = fstep.compile(step, donate=True, cuda_graphs=device == "cuda")
    eval_step = fstep.make_eval_step(model, loss_fn, weights="ema")
    state, meter = train_step.init(seed=0), fstep.Meter()

    def validation_loss(state: fstep.TrainState) -> float:
        return fstep.evaluate(eval_step, state, windows.to(device).split(64))["loss"]

    with fstep.Interrupts() as interrupts, ExitStack() as stack:
        loggers = [fstep.WandbLogger(project="fstep-demo")] if options.wandb else []
        logger = stack.enter_context(fstep.Loggers(*loggers))
        checkpoints = options.checkpoint and fstep.Checkpointer(options.checkpoint)
        if checkpoints:
            state = stack.enter_context(checkpoints).resume(state)
            logger.load_state_dict(checkpoints.extra() or {})

        first = int(state.step)
        print(f"{len(train_text):,} bytes of text, on {device}, from step {first} to {steps}.")
        if first < steps:
            print("Compiling the step, which takes up to a minute the first time...", flush=True)
        bar = tqdm(range(first, steps), initial=first, total=steps, unit="step", delay=0.1)
        for n in stack.enter_context(bar):
            batch = text.random_windows(train_text, rows=ROWS, context=CONTEXT, seed=n)
            state, metrics = train_step(state, fstep.to_device(batch, device))
            meter.add(metrics)
            if (n + 1) % EVALUATE_EVERY == 0 or n + 1 == steps or interrupts.received:
                scores = {"loss": meter.read()["loss"], "validation": validation_loss(state)}
                meter.reset()
                bar.set_postfix(scores)
                logger.log(scores, step=n + 1)
                if checkpoints:
                    checkpoints.save(state, scores, extra=logger.state_dict())
                if interrupts.received:
                    break

    with fstep.bind(model, state, weights="ema"):
        print(f"\n{text.printable(model.generate(windows[0, :16].to(device), 400))}\n")
    print(f"Validation loss of the EMA weights: {validation_loss(state):.3f} nats a byte.")
    print(f"A bigram model of the same text: {text.bigram_loss(train_text, windows):.3f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m fstep.demo", description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="train on this file")
    parser.add_argument("--steps", type=int, help="by default up to 1200, fewer for a short text")
    parser.add_argument("--checkpoint", metavar="DIR", help="save there, and resume from there")
    parser.add_argument("--wandb", action="store_true", help="log to Weights & Biases")
    arguments = parser.parse_args()
    if arguments.steps is not None and arguments.steps < 1:
        parser.error("--steps must be 1 or more")
    try:
        main(arguments)
    except KeyboardInterrupt:
        raise SystemExit(130) from None
