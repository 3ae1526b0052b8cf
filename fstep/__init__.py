"""JAX-style training for PyTorch: one immutable state, one pure step, compiled whole."""

from fstep import tree
from fstep._new_gradients import *  # noqa: F403
from fstep._new_inspection import *  # noqa: F403
from fstep._new_library import *  # noqa: F403
from fstep._new_optimizers import *  # noqa: F403
from fstep.checkpoint.checkpointer import Checkpointer
from fstep.checkpoint.errors import CheckpointError
from fstep.compiler.api import compile
from fstep.compiler.errors import CompileError, FallbackWarning
from fstep.core.flow import Flow
from fstep.core.hyper import hyper
from fstep.core.metrics import Max, Mean, Min, Output, Sum
from fstep.core.state import DonatedError, TrainState
from fstep.core.transform import Transform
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
from fstep.loop.skips import SkipLimit
from fstep.step.evaluation import make_eval_step
from fstep.step.train import make_step
from fstep.step.weights import bind, state_dict
from fstep.transforms.averages import ema
from fstep.transforms.clipping import clip_by_global_norm, clip_by_value
from fstep.transforms.combinators import chain, partition, when
from fstep.transforms.guards import skip_nonfinite
from fstep.transforms.optimizers import adam, adamw, sgd
from fstep.transforms.schedules import warmup_cosine
from fstep.transforms.torch_optim import export_run, import_optimizer, import_run

__all__ = [
    "CheckpointError",
    "Checkpointer",
    "CompileError",
    "ConsoleLogger",
    "DonatedError",
    "EarlyStopping",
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
    "RetryOutOfMemory",
    "SkipLimit",
    "StepLoader",
    "StepSampler",
    "Sum",
    "TensorBoardLogger",
    "TrainState",
    "Transform",
    "WandbLogger",
    "adam",
    "adamw",
    "bind",
    "chain",
    "clip_by_global_norm",
    "clip_by_value",
    "compile",
    "ema",
    "evaluate",
    "export_run",
    "fit",
    "hyper",
    "import_optimizer",
    "import_run",
    "make_eval_step",
    "make_step",
    "partition",
    "prefetch",
    "sgd",
    "skip_nonfinite",
    "state_dict",
    "to_device",
    "tree",
    "warmup_cosine",
    "when",
]
