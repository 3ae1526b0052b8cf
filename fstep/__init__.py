"""JAX-style training for PyTorch: one immutable state, one pure step, compiled whole."""

from fstep import metrics, testing, tree
from fstep.checkpoint.checkpointer import Checkpointer
from fstep.checkpoint.errors import CheckpointError
from fstep.compiler.api import compile
from fstep.compiler.errors import CompileError
from fstep.core.flow import Flow
from fstep.core.hyper import hyper
from fstep.core.messages import FallbackWarning
from fstep.core.metrics import Max, Mean, Min, Output, Sum
from fstep.core.state import DonatedError, TrainState
from fstep.core.transform import Transform
from fstep.distributed.gathering import gather, unshard
from fstep.distributed.world import RankError, alone
from fstep.inspection.explaining import Explanation, explain, rewind
from fstep.inspection.profiling import Profile, profile
from fstep.loop.bad_steps import BadSteps
from fstep.loop.data.by_step import StepLoader, StepSampler
from fstep.loop.data.devices import to_device
from fstep.loop.data.feed import Feed
from fstep.loop.data.prefetch import prefetch
from fstep.loop.early_stopping import EarlyStopping
from fstep.loop.evaluation import evaluate
from fstep.loop.fit import fit
from fstep.loop.interrupts import Interrupts
from fstep.loop.loggers.base import Logger, Loggers
from fstep.loop.loggers.console import ConsoleLogger
from fstep.loop.loggers.json_lines import JsonLinesLogger
from fstep.loop.loggers.tensorboard import TensorBoardLogger
from fstep.loop.loggers.values import Histogram, Image
from fstep.loop.loggers.wandb import WandbLogger
from fstep.loop.memory import RetryOutOfMemory
from fstep.loop.meter import Meter
from fstep.loop.ranks import Vote
from fstep.loop.skips import SkipLimit
from fstep.step.batch_norm import recompute_batch_norm
from fstep.step.evaluation import make_eval_step
from fstep.step.making import make_step
from fstep.step.per_example import clip_per_example
from fstep.step.sam import sam
from fstep.step.sweeps import member, stack, sweep
from fstep.step.taps import tap
from fstep.step.tasks import Task, Tasks
from fstep.step.weights import bind, state_dict
from fstep.transforms.accumulation import accumulate
from fstep.transforms.averages import ema, swa
from fstep.transforms.clipping import clip_adaptive, clip_by_global_norm, clip_by_value
from fstep.transforms.combinators import chain, partition, when
from fstep.transforms.foreign.api import from_torch
from fstep.transforms.guards import skip_above_norm, skip_nonfinite, skip_spikes
from fstep.transforms.monitors import monitor
from fstep.transforms.optimizers import (
    adafactor,
    adagrad,
    adam,
    adamw,
    lamb,
    lars,
    layerwise_decay,
    lion,
    lookahead,
    muon,
    nadam,
    radam,
    rmsprop,
    schedule_free_adamw,
    sgd,
)
from fstep.transforms.rewriting import add_noise, scale_grads, zero_nonfinite
from fstep.transforms.schedules import (
    constant_schedule,
    cosine_decay,
    cosine_restarts,
    exponential_decay,
    in_epochs,
    inverse_sqrt_decay,
    join_schedules,
    linear_schedule,
    one_cycle,
    polynomial_decay,
    reduce_on_plateau,
    step_decay,
    warmup,
    warmup_cosine,
    warmup_stable_decay,
)
from fstep.transforms.torch_optim import export_run, import_optimizer, import_run

__all__ = [
    "BadSteps",
    "CheckpointError",
    "Checkpointer",
    "CompileError",
    "ConsoleLogger",
    "DonatedError",
    "EarlyStopping",
    "Explanation",
    "FallbackWarning",
    "Feed",
    "Flow",
    "Histogram",
    "Image",
    "Interrupts",
    "JsonLinesLogger",
    "Logger",
    "Loggers",
    "Max",
    "Mean",
    "Meter",
    "Min",
    "Output",
    "Profile",
    "RankError",
    "RetryOutOfMemory",
    "SkipLimit",
    "StepLoader",
    "StepSampler",
    "Sum",
    "Task",
    "Tasks",
    "TensorBoardLogger",
    "TrainState",
    "Transform",
    "Vote",
    "WandbLogger",
    "accumulate",
    "adafactor",
    "adagrad",
    "adam",
    "adamw",
    "add_noise",
    "alone",
    "bind",
    "chain",
    "clip_adaptive",
    "clip_by_global_norm",
    "clip_by_value",
    "clip_per_example",
    "compile",
    "constant_schedule",
    "cosine_decay",
    "cosine_restarts",
    "ema",
    "evaluate",
    "explain",
    "exponential_decay",
    "export_run",
    "fit",
    "from_torch",
    "gather",
    "hyper",
    "import_optimizer",
    "import_run",
    "in_epochs",
    "inverse_sqrt_decay",
    "join_schedules",
    "lamb",
    "lars",
    "layerwise_decay",
    "linear_schedule",
    "lion",
    "lookahead",
    "make_eval_step",
    "make_step",
    "member",
    "metrics",
    "monitor",
    "muon",
    "nadam",
    "one_cycle",
    "partition",
    "polynomial_decay",
    "prefetch",
    "profile",
    "radam",
    "recompute_batch_norm",
    "reduce_on_plateau",
    "rewind",
    "rmsprop",
    "sam",
    "scale_grads",
    "schedule_free_adamw",
    "sgd",
    "skip_above_norm",
    "skip_nonfinite",
    "skip_spikes",
    "stack",
    "state_dict",
    "step_decay",
    "swa",
    "sweep",
    "tap",
    "testing",
    "to_device",
    "tree",
    "unshard",
    "warmup",
    "warmup_cosine",
    "warmup_stable_decay",
    "when",
    "zero_nonfinite",
]
