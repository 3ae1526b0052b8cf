"""Fine-tune MiniLM to tell which part of Python's manual a sentence is from. Macro F1: 0.85.

    python examples/fine_tuning.py
    torchrun --nproc-per-node 2 examples/fine_tuning.py

Stop it at any moment, and the same command goes on. The best weights end up in a folder that
`AutoModelForSequenceClassification.from_pretrained` opens.
"""

import argparse
import os
import re
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from sklearn.metrics import f1_score
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import fstep

TOPICS = "compound", "debugger", "formatstrings", "specialnames", "string-methods", "typesmapping"
Sentences = list[tuple[str, int]]


def sentences() -> tuple[Sentences, Sentences]:
    """For training and validation. Every fifth paragraph is held out whole."""
    found = [
        (sentence, label, number % 5 == 0)
        for label, topic in enumerate(TOPICS)
        for number, paragraph in enumerate(topics[topic].split("\n\n"))
        for sentence in re.split(r"(?<=\.) ", " ".join(paragraph.split()))
        if sentence.count(" ") >= 5
    ]
    repeats = Counter(sentence for sentence, *_ in found)
    found = [own for own in found if repeats[own[0]] == 1]
    return tuple([own[:2] for own in found if own[2] == is_held] for is_held in (False, True))


def loss_fn(model: Any, batch: Any) -> Any:
    outputs, labels = model(**batch), batch["labels"]
    return outputs.loss, {
        "accuracy": fstep.metrics.accuracy(outputs.logits, labels),
        "answers": fstep.Output((labels, outputs.logits.argmax(-1))),
    }


def make_transform(model: Any, epochs: float, steps_per_epoch: int) -> fstep.Transform:
    by_epoch = fstep.warmup_cosine(5e-3, warmup_steps=0.1 * epochs, total_steps=epochs)
    return fstep.chain(
        fstep.skip_nonfinite(),
        fstep.clip_by_global_norm(1.0),
        fstep.partition(
            pretrained=(f"{model.base_model_prefix}.*", fstep.adamw(5e-5)),
            head=("*", fstep.adamw(fstep.in_epochs(by_epoch, steps_per_epoch=steps_per_epoch))),
        ),
    )


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    add("--epochs", type=float, default=2.5)
    add("--evaluate-every", type=int, default=50)
    add("--wandb", choices=["offline", "online", "disabled"], default="offline")
    add("--eager", action="store_true", help="do not compile")
    add("--out", type=Path, default=Path("runs/fine_tuning"))
    options = parser.parse_args(arguments)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    ranks = int(os.getenv("WORLD_SIZE", "1"))
    mesh = dist.init_device_mesh(device, (ranks,)) if ranks > 1 else None
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    names = dict(enumerate(TOPICS))
    model = AutoModelForSequenceClassification.from_pretrained(options.model, id2label=names)
    model = model.to(device).train()

    def collate(examples: Sentences) -> Any:
        texts, labels = zip(*examples, strict=True)
        batch = tokenizer(texts, padding=True, truncation=True, max_length=40, return_tensors="pt")
        return {**batch, "labels": torch.tensor(labels)}

    training, held_out = sentences()
    loader = fstep.StepLoader(training, 16, collate_fn=collate)
    validation = fstep.StepLoader(held_out, 64, shuffle=False, collate_fn=collate)
    transform = make_transform(model, options.epochs, loader.steps_per_epoch)
    train_step = fstep.make_step(model, loss_fn, transform, mesh=mesh)
    if not options.eager:
        train_step = fstep.compile(train_step, donate=True, dynamic=True)
    eval_step = fstep.make_eval_step(model, loss_fn, mesh=mesh)

    def evaluator(state: fstep.TrainState) -> dict[str, float]:
        scores = fstep.evaluate(eval_step, state, fstep.prefetch(validation, device), gather=True)
        return {"f1": f1_score(*scores.pop("answers").tree, average="macro"), **scores}

    config = {"model": options.model, "epochs": options.epochs}
    loggers = [
        fstep.ConsoleLogger(options.out / "log.txt"),
        fstep.WandbLogger(project="fstep", config=config, dir=options.out, mode=options.wandb),
    ]
    folder = options.out / "checkpoints"
    with fstep.Checkpointer(folder, keep=1, best="eval/f1", mode="max") as checkpoints:
        last = fstep.fit(
            train_step,
            train_step.init(),
            loader,
            steps=round(options.epochs * loader.steps_per_epoch),
            checkpoints=checkpoints,
            loggers=loggers,
            log_every=25,
            evaluate=evaluator,
            evaluate_every=options.evaluate_every,
        )
        best = checkpoints.restore(like=last, step=checkpoints.best_step())

    if mesh is None or mesh.get_rank() == 0:
        model.load_state_dict(fstep.state_dict(model, best))
        model.save_pretrained(options.out / "model")
        tokenizer.save_pretrained(options.out / "model")
        print(f"The weights of step {int(best.step)} are in {options.out / 'model'}.")
    if mesh is not None:
        dist.destroy_process_group()
    return checkpoints.metrics(int(best.step))


if __name__ == "__main__":
    main()
