"""JAX-style training for PyTorch: one immutable state, one pure step, compiled whole."""

from fstep import tree
from fstep.compiler.api import compile
from fstep.compiler.errors import CompileError, FallbackWarning
from fstep.core.flow import Flow
from fstep.core.hyper import hyper
from fstep.core.metrics import Max, Mean, Min, Output, Sum
from fstep.core.state import DonatedError, TrainState
from fstep.core.transform import Transform
from fstep.step.evaluation import make_eval_step
from fstep.step.train import make_step
from fstep.step.weights import bind, state_dict
from fstep.transforms.averages import ema
from fstep.transforms.clipping import clip_by_global_norm, clip_by_value
from fstep.transforms.combinators import chain, partition, when
from fstep.transforms.guards import skip_nonfinite
from fstep.transforms.optimizers import adam, adamw, sgd
from fstep.transforms.schedules import warmup_cosine

__all__ = [
    "CompileError",
    "DonatedError",
    "FallbackWarning",
    "Flow",
    "Max",
    "Mean",
    "Min",
    "Output",
    "Sum",
    "TrainState",
    "Transform",
    "adam",
    "adamw",
    "bind",
    "chain",
    "clip_by_global_norm",
    "clip_by_value",
    "compile",
    "ema",
    "hyper",
    "make_eval_step",
    "make_step",
    "partition",
    "sgd",
    "skip_nonfinite",
    "state_dict",
    "tree",
    "warmup_cosine",
    "when",
]
