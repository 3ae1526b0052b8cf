"""Teach DistilGPT2 to rewrite dates, with peft's LoRA on a base that is split among the ranks.

    python examples/lora.py
    torchrun --nproc-per-node 2 examples/lora.py

The model is made on the meta device, and each rank reads only its rows of the pretrained weights.
Stop it at any moment, and the same command goes on. The adapter ends up in a folder that
`peft.PeftModel.from_pretrained` opens.
"""

import argparse
import datetime
import os
import random
from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import fstep

FORMS = "{d} %B %Y", "%B {d}, %Y", "%A, %b {d} %Y", "It was day {d} of %B in the year %Y"
Pairs = list[tuple[str, str]]


def dates(count: int) -> Pairs:
    """Prompts and their answers, such as ("3 May 1987 =", " 1987-05-03"). No day comes twice."""
    draw, first = random.Random(0), datetime.date(1950, 1, 1)
    days = [first + datetime.timedelta(n) for n in draw.sample(range(27000), count)]
    return [(f"{x:{draw.choice(FORMS).format(d=x.day)}} =", f" {x}") for x in days]


def make_model(name: str) -> Any:
    with torch.device("meta"):
        base = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype="float32")
    is_gpt2 = base.config.model_type == "gpt2"  # Its linear layers are stored transposed.
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", lora_alpha=16, target_modules="all-linear", fan_in_fan_out=is_gpt2
    )
    return peft.get_peft_model(base, config)


def collate(tokenizer: Any, pairs: Pairs) -> dict[str, torch.Tensor]:
    """Padded to the longest row. Only the answers are scored, not the prompts or the padding."""
    prompts = [tokenizer.encode(prompt) for prompt, _ in pairs]
    answers = [
        tokenizer.encode(x + tokenizer.eos_token, add_special_tokens=False) for _, x in pairs
    ]
    rows = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    batch = tokenizer.pad({"input_ids": rows}, padding_side="right", return_tensors="pt")
    labels = batch["input_ids"].where(batch["attention_mask"].bool(), -100)
    for row, prompt in zip(labels, prompts, strict=True):
        row[: len(prompt)] = -100
    return {**batch, "labels": labels}


def generate(model: Any, tokenizer: Any, prompts: list[str]) -> list[str]:
    inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    options = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": tokenizer.pad_token_id}
    tokens = model.eval().generate(**inputs.to(model.device), **options)
    return tokenizer.batch_decode(tokens[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a name or a folder")
    add("--steps", type=int, default=100)
    add("--eager", action="store_true", help="do not compile")
    add("--out", type=Path, default=Path("runs/lora"))
    options = parser.parse_args(arguments)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    ranks = int(os.getenv("WORLD_SIZE", "1"))
    mesh = dist.init_device_mesh(device, (ranks,)) if ranks > 1 else None
    model, tokenizer = make_model(options.model), AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def loader(pairs: Pairs, **more: Any) -> fstep.StepLoader:
        return fstep.StepLoader(pairs, 16, collate_fn=lambda x: collate(tokenizer, x), **more)

    pairs = dates(4064)
    held_out, training = pairs[:64], pairs[64:]
    rate = fstep.warmup_cosine(2e-3, warmup_steps=options.steps // 10, total_steps=options.steps)
    transform = fstep.chain(fstep.skip_nonfinite(), fstep.clip_by_global_norm(1), fstep.adamw(rate))
    train_step = fstep.make_step(model, fstep.token_loss, transform, mesh=mesh, shard="params")
    if not options.eager:
        train_step = fstep.compile(train_step, donate=True, dynamic=True)
    eval_step = fstep.make_eval_step(model, fstep.token_loss, mesh=mesh)
    validation = fstep.prefetch(loader(held_out, shuffle=False), device)

    with fstep.Checkpointer(options.out / "checkpoints", keep=1, save_frozen=False) as checkpoints:
        state = fstep.fit(
            train_step,
            train_step.init(weights=options.model, device=device),
            loader(training),
            steps=options.steps,
            checkpoints=checkpoints,
            save_every=25,
            loggers=fstep.ConsoleLogger(),
            log_every=10,
            evaluate=lambda state: fstep.evaluate(eval_step, state, validation),
        )

    # Every rank takes part in both. The first gathers only the adapter, and `bind` the base too.
    adapter = dict(fstep.unshard(state.params))
    with fstep.bind(model, state):
        answers = generate(model, tokenizer, [prompt for prompt, _ in held_out])
    right = sum(a == b for a, (_, b) in zip(answers, held_out, strict=True)) / len(answers)
    if mesh is None or mesh.get_rank() == 0:
        model.save_pretrained(
            options.out / "adapter", state_dict=adapter, save_embedding_layers=False
        )
        print(
            *(prompt + x for (prompt, _), x in zip(held_out[:4], answers, strict=False)), sep="\n"
        )
        print(f"{right:.0%} of new dates are right. The adapter is in {options.out / 'adapter'}.")
    if mesh is not None:
        dist.destroy_process_group()
    return {"right": right, **checkpoints.metrics()}


if __name__ == "__main__":
    main()
