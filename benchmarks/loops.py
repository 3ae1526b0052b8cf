"""One training step, written in each of the ways that PyTorch offers.

The step is forward, backward, a finite check, a global-norm clip, AdamW and an EMA. A loop takes a
workload, whose model it may change, and yields the loss of one step after another.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn

import fstep
from benchmarks.workloads import Batch, Workload, loss_fn

MAX_NORM, BETAS, EPS, WEIGHT_DECAY, DECAY = 1.0, (0.9, 0.999), 1e-8, 0.01, 0.999

Losses = Iterator[Any]


def make_step(
    model: nn.Module, lr: float = 1e-3, loss_fn: Callable = loss_fn, **options: Any
) -> Callable:
    transform = fstep.chain(
        fstep.skip_nonfinite(),
        fstep.clip_by_global_norm(MAX_NORM),
        fstep.adamw(lr),
        fstep.ema(DECAY),
    )
    return fstep.make_step(model, loss_fn, transform, **options)


def fstep_loop(work: Workload, *, compiled: bool, **options: bool) -> Losses:
    step = make_step(
        work.model, work.lr, work.loss_fn, precision=work.precision, microbatches=work.microbatches
    )
    state = step.init()
    if compiled:
        step = fstep.compile(step, **{"fullgraph": True} | options)
    for batch in cycle(work.batches):
        state, metrics = step(state, batch)
        yield metrics["loss"]


def torch_loop(
    work: Workload, *, fused: bool, mode: str | None = None, dynamic: bool | None = None
) -> Losses:
    """With a `mode`, the model goes through `torch.compile`."""
    model = torch.compile(work.model, mode=mode, dynamic=dynamic) if mode else work.model
    params = list(model.parameters())
    averages = [p.detach().clone() for p in params]
    optimizer = torch.optim.AdamW(params, lr=work.lr, fused=fused or None)
    n = work.microbatches
    for parts in cycle([_microbatches(batch, n) for batch in work.batches]):
        if mode == "reduce-overhead":
            torch.compiler.cudagraph_mark_step_begin()
        optimizer.zero_grad()
        losses = []
        for part in parts:
            with _autocast(work):
                loss = work.loss_fn(model, part)
            (loss if n == 1 else loss / n).backward()
            losses.append(loss.detach())
        if _goes_on(optimizer, nn.utils.clip_grad_norm_(params, MAX_NORM, foreach=fused or None)):
            optimizer.step()
            _average(averages, params, foreach=fused)
        yield losses[0] if n == 1 else sum(losses) / n


def channels_last_loop(work: Workload) -> Losses:
    return torch_loop(_channels_last(work), fused=True, mode="default")


def reduce_overhead_loop(work: Workload) -> Losses:
    """The model's passes as CUDA graphs, channels-last if it has convolutions."""
    return torch_loop(_channels_last(work), fused=True, mode="reduce-overhead")


def func_loop(work: Workload) -> Losses:
    """A pure step by hand, with all of it under `torch.compile`."""
    model, lr = work.model, work.lr

    def objective(params: dict, buffers: dict, batch: Batch) -> tuple[Tensor, dict]:
        buffers = {name: buffer.clone() for name, buffer in buffers.items()}

        def bound(*args: Any, **kwargs: Any) -> Any:
            return torch.func.functional_call(model, (params, buffers), args, kwargs)

        with _autocast(work):
            return work.loss_fn(bound, batch), buffers

    @torch.compile
    def step(params: dict, buffers: dict, slots: dict, count: Tensor, batch: Batch) -> tuple:
        differentiate = torch.func.grad_and_value(objective, has_aux=True)
        grads, (loss, new_buffers) = differentiate(params, buffers, batch)
        norm = torch.stack([g.square().sum() for g in grads.values()]).sum().sqrt()
        keep = functools.partial(torch.where, norm.isfinite())
        scale = (MAX_NORM / (norm + 1e-6)).clamp(max=1)
        first, second = (1 - beta ** (count + 1) for beta in BETAS)
        new_params, new_slots = {}, {}
        for name, p in params.items():
            g, (m, v, average) = grads[name] * scale, slots[name]
            new_m, new_v = m.lerp(g, 1 - BETAS[0]), v.lerp(g * g, 1 - BETAS[1])
            new = p * (1 - lr * WEIGHT_DECAY) - lr / first * new_m / ((new_v / second).sqrt() + EPS)
            new_average = average.lerp(new, 1 - DECAY)
            new_params[name] = keep(new, p)
            new_slots[name] = keep(new_m, m), keep(new_v, v), keep(new_average, average)
        new_buffers = {name: keep(new_buffers[name], old) for name, old in buffers.items()}
        return new_params, new_buffers, new_slots, keep(count + 1, count), loss

    params = {name: p.detach() for name, p in model.named_parameters()}
    buffers, count = dict(model.named_buffers()), torch.zeros((), device=work.device)
    slots = {k: (torch.zeros_like(p), torch.zeros_like(p), p.clone()) for k, p in params.items()}
    for batch in cycle(work.batches):
        params, buffers, slots, count, loss = step(params, buffers, slots, count, batch)
        yield loss


def torchopt_loop(work: Workload) -> Losses:
    """TorchOpt's functional API, in place and with its accelerated Adam."""
    import torchopt

    params = tuple(work.model.parameters())
    averages = [p.detach().clone() for p in params]
    is_accelerated = torchopt.accelerated_op_available(work.device)
    optimizer = torchopt.adamw(work.lr, use_accelerated_op=is_accelerated)
    state = optimizer.init(params)
    for batch in cycle(work.batches):
        with _autocast(work):
            loss = work.loss_fn(work.model, batch)
        grads = torch.autograd.grad(loss, params)
        # TorchOpt's own clip does not give out the norm, which would then be taken twice.
        norm = nn.utils.get_total_norm(grads, foreach=True)
        if norm.isfinite():
            with torch.no_grad():
                torch._foreach_mul_(grads, (MAX_NORM / (norm + 1e-6)).clamp(max=1))
                grads, state = optimizer.update(grads, state, params=params, inplace=True)
                torchopt.apply_updates(params, grads, inplace=True)
            _average(averages, params, foreach=True)
        del grads
        yield loss.detach()


def fabric_loop(work: Workload) -> Losses:
    """Fabric around a compiled model, channels-last if it has convolutions, and fused AdamW."""
    from lightning_fabric import Fabric

    work = _channels_last(work)
    precision = "bf16-mixed" if work.precision else "32-true"
    fabric = Fabric(accelerator=work.device.type, devices=1, precision=precision)
    params = list(work.model.parameters())
    averages = [p.detach().clone() for p in params]
    model, optimizer = fabric.setup(
        torch.compile(work.model), torch.optim.AdamW(params, lr=work.lr, fused=True)
    )
    for batch in cycle(work.batches):
        optimizer.zero_grad()
        loss = work.loss_fn(model, batch)
        fabric.backward(loss)
        norm = fabric.clip_gradients(model, optimizer, max_norm=MAX_NORM, error_if_nonfinite=False)
        if _goes_on(optimizer.optimizer, norm):
            optimizer.step()
            _average(averages, params, foreach=True)
        yield loss.detach()


def _goes_on(optimizer: torch.optim.Optimizer, norm: Tensor) -> bool:
    """Whether to update. On a GPU the host would wait for the answer, so a fused optimizer gets it
    as from a `GradScaler`, and skips by itself. The average then moves even so, at no cost."""
    if norm.is_cpu or not optimizer.defaults["fused"]:
        return bool(norm.isfinite())
    optimizer.found_inf = (norm < torch.inf).logical_not().float()
    return True


def _autocast(work: Workload) -> AbstractContextManager[Any]:
    return torch.autocast(work.device.type, torch.bfloat16) if work.precision else nullcontext()


def _microbatches(batch: Batch, n: int) -> list[Batch]:
    return [batch] if n == 1 else list(zip(*(x.chunk(n) for x in batch), strict=True))


def _channels_last(work: Workload) -> Workload:
    if not any(isinstance(module, nn.Conv2d) for module in work.model.modules()):
        return work
    batches = [(x.to(memory_format=torch.channels_last), y) for x, y in work.batches]
    return replace(work, model=work.model.to(memory_format=torch.channels_last), batches=batches)


@torch.no_grad()
def _average(averages: list[Tensor], params: Any, *, foreach: bool) -> None:
    if foreach:
        torch._foreach_lerp_(averages, params, 1 - DECAY)
    else:
        for average, p in zip(averages, params, strict=True):
            average.lerp_(p, 1 - DECAY)
