"""JAX-style training for PyTorch: one immutable state, one pure step, compiled whole."""

from fstep import metrics, testing, tree
from fstep.api import make_eval_step, make_step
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
from fstep.distributed.gather import gather, unshard
from fstep.distributed.world import RankError, alone
from fstep.inspection.explain import Explanation, explain, rewind
from fstep.inspection.profile import Profile, profile
from fstep.loop.bad_steps import BadSteps
from fstep.loop.data.devices import to_device
from fstep.loop.data.feed import Feed
from fstep.loop.data.prefetch import prefetch
from fstep.loop.data.step_loader import StepLoader, StepSampler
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
from fstep.loop.meter import Meter
from fstep.loop.out_of_memory import RetryOutOfMemory
from fstep.loop.skip_limit import SkipLimit
from fstep.loop.vote import Vote
from fstep.step.batch_norm import recompute_batch_norm
from fstep.step.grad.per_example import clip_per_example
from fstep.step.grad.sam import sam
from fstep.step.grad.taps import tap
from fstep.step.grad.tasks import Task, Tasks
from fstep.step.model.weights import bind, state_dict
from fstep.step.sweep import member, stack, sweep
from fstep.transforms.accumulation import accumulate
from fstep.transforms.averages import ema, swa
from fstep.transforms.clipping import clip_adaptive, clip_by_global_norm, clip_by_value
from fstep.transforms.combinators import chain, partition, when
from fstep.transforms.elementwise import add_noise, scale_grads, zero_nonfinite
from fstep.transforms.from_torch.api import from_torch
from fstep.transforms.guards import skip_above_norm, skip_nonfinite, skip_spikes
from fstep.transforms.monitors import monitor
from fstep.transforms.optimizers.adafactor import adafactor
from fstep.transforms.optimizers.adagrad import adagrad, rmsprop
from fstep.transforms.optimizers.adam import adam, adamw, nadam, radam
from fstep.transforms.optimizers.layerwise_decay import layerwise_decay
from fstep.transforms.optimizers.lookahead import lookahead
from fstep.transforms.optimizers.momentum import lion, sgd
from fstep.transforms.optimizers.muon import muon
from fstep.transforms.optimizers.schedule_free import schedule_free_adamw
from fstep.transforms.optimizers.trust_ratio import lamb, lars
from fstep.transforms.schedules.combinators import in_epochs, join_schedules, warmup
from fstep.transforms.schedules.cycles import (
    cosine_restarts,
    one_cycle,
    warmup_cosine,
    warmup_stable_decay,
)
from fstep.transforms.schedules.decays import (
    constant_schedule,
    cosine_decay,
    exponential_decay,
    inverse_sqrt_decay,
    linear_schedule,
    polynomial_decay,
    step_decay,
)
from fstep.transforms.schedules.plateau import reduce_on_plateau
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
