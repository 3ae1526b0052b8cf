"""`make_step` and `make_eval_step`, which give a step the strategy that its mesh calls for."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from torch import nn

from fstep.core import Selector, Transform
from fstep.core.checks import require_choice
from fstep.parallel.data_parallel import DataParallel
from fstep.parallel.evaluation import MeshEvaluation
from fstep.parallel.tensor_parallel import TensorParallel
from fstep.step.evaluation import EvalStep
from fstep.step.grad.losses import LossFunction
from fstep.step.grad.methods import Gradients, Method
from fstep.step.grad.taps import Tap
from fstep.step.model.batches import CountExamples, Split
from fstep.step.model.binding import DTensorBinding, ModuleSelector, binding_for
from fstep.step.model.precision import Precision
from fstep.step.strategy import Strategy
from fstep.step.train import Step


def make_step(
    model: Any,
    loss_fn: LossFunction,
    transform: Transform,
    *,
    precision: Precision = None,
    microbatches: int = 1,
    split: Split | None = None,
    examples: CountExamples | None = None,
    freeze: Selector = (),
    remat: ModuleSelector = (),
    gradients: Gradients | Method | None = None,
    taps: Sequence[Tap] = (),
    carry: Any = None,
    allow_eval_mode: bool = False,
    mesh: Any = None,
    shard: Literal["optimizer", "params"] | None = None,
    sync_batch_norm: bool = False,
    buffers: Literal["mean", "first"] = "mean",
) -> Step:
    """Make a pure function `(state, batch) -> (state, metrics)` that trains `model`.

    Args:
        model: An `nn.Module` or a pytree of tensors. It is never changed. Submodules run in the
            modes that they have now.
        loss_fn: `(model, batch) -> loss` or `(loss, aux)`. If it declares a keyword `state`, it
            gets that too.
        transform: What becomes of the gradients: an optimizer, or a `chain` around one.
        precision: "bf16" or "fp16" for autocast. fp16 also scales the loss.
        microbatches: Take the gradient of the batch in this many parts.
        split: `(batch, n) -> list of batches`, where dimension 0 does not count examples.
        examples: `batch -> int`, where the length of its first tensor is not its size.
        freeze: Selects parameters that this step leaves alone.
        remat: Selects submodules, such as "layers.*", whose activations are computed again in the
            backward pass and not kept. Where one calls another, the outer one counts.
        gradients: Another way to take them: `sam(...)`, `clip_per_example(...)`, or a function
            `(differentiate, state, batch)` that returns what `differentiate(state, batch)` does.
        taps: Each `tap(...)` reports some modules' activations, or their gradients, as metrics.
        carry: The initial `state.carry`.
        allow_eval_mode: Train a model whose root is in eval mode.
        mesh: A `DeviceMesh` of all ranks. Each calls the step with its own batch, and gets what one
            process would for all of them. Without one, the next three do nothing.
        shard: Split `opt_state` among the ranks of the mesh's last dimension, with "optimizer", or
            the parameters too, with "params".
        sync_batch_norm: Take BatchNorm's statistics over the examples of all ranks.
        buffers: Whether floating buffers become the ranks' "mean", weighted by their examples, or
            those of the "first".

    Returns:
        The step. `step.init()` makes its first state.

    Raises:
        ValueError: The model is in eval mode or has nothing to train, or an option is out of range.
        TypeError: `model`, `loss_fn` or `transform` is of the wrong kind.

    >>> import fstep, torch
    >>> step = make_step({"w": torch.tensor(3.0)}, lambda m, x: (m["w"] - x) ** 2, fstep.sgd(0.25))
    >>> state, metrics = step(step.init(), torch.tensor(1.0))
    >>> state.params["w"], metrics["loss"]
    (tensor(2.), tensor(4.))
    """
    if isinstance(model, nn.Module) and not model.training and not allow_eval_mode:
        raise ValueError(
            "The model is in eval mode, as from_pretrained leaves it, so dropout and BatchNorm "
            "would not train. Call model.train() first, or pass allow_eval_mode=True."
        )
    return Step(
        binding_for(model),
        loss_fn,
        transform,
        precision=precision,
        microbatches=microbatches,
        split=split,
        examples=examples,
        freeze=freeze,
        remat=remat,
        gradients=gradients,
        taps=taps,
        carry=carry,
        mesh=mesh,
        shard=shard,
        sync_batch_norm=sync_batch_norm,
        buffers=buffers,
        make_strategy=_training_strategy,
        kept_strategy=None,
    )


def make_eval_step(
    model: Any,
    loss_fn: LossFunction,
    *,
    weights: str = "params",
    precision: Precision = None,
    examples: CountExamples | None = None,
    mesh: Any = None,
) -> EvalStep:
    """Make a pure function `(state, batch, *, seed=0) -> metrics` that runs `model` in eval mode.

    Random draws depend on `state.rng` and `seed` alone, so two states of a run meet the same noise.

    Args:
        model: An `nn.Module` or a pytree of tensors. It is never changed.
        loss_fn: As for `make_step`, but the loss that it returns may be `None`.
        weights: "params", or the name of an average such as "ema".
        precision: "bf16" or "fp16" for autocast.
        examples: `batch -> int`, where the length of its first tensor is not its size.
        mesh: A `DeviceMesh` of all ranks. Each calls the step, and gets the metrics of all the
            batches and the `Output`s of its own.

    Returns:
        The evaluation step.

    Raises:
        ValueError: `precision` is unknown, or the mesh does not hold every rank.
        TypeError: `model` or `loss_fn` is of the wrong kind.
    """
    binding = binding_for(model, training=False)
    options: dict[str, Any] = {"weights": weights, "precision": precision, "examples": examples}
    return EvalStep(binding, loss_fn, **options, mesh=mesh, make_strategy=_evaluation_strategy)


def _training_strategy(step: Step) -> Strategy:
    require_choice("shard", step.shard, (None, "optimizer", "params"))
    require_choice("buffers", step.buffers, ("mean", "first"))
    return _strategy(step, DataParallel)


def _evaluation_strategy(step: EvalStep) -> Strategy:
    return _strategy(step, lambda step: MeshEvaluation(step.mesh, step.binding, step.loss_fn))


def _strategy(step: Step | EvalStep, for_data: Callable[[Any], Strategy]) -> Strategy:
    if not isinstance(step.binding, DTensorBinding):
        return Strategy(step.loss_fn) if step.mesh is None else for_data(step)
    if step.mesh is None:
        raise ValueError("The model has DTensors, so the step needs the mesh they are on: mesh=...")
    return TensorParallel(step, for_data)
