"""JAX-style training for PyTorch: one immutable state, one pure step, compiled whole."""

import typing as _typing

from fstep import metrics as metrics, testing as testing, tree as tree
from fstep.api import make_eval_step as make_eval_step, make_step as make_step
from fstep.checkpoint.checkpointer import Checkpointer as Checkpointer
from fstep.checkpoint.errors import CheckpointError as CheckpointError
from fstep.compiler.api import compile as compile
from fstep.compiler.errors import (
    CompileError as CompileError,
    MemoryBudgetError as MemoryBudgetError,
)
from fstep.compiler.verification.api import verify as verify
from fstep.compiler.verification.result import Verification as Verification
from fstep.core.flow import Flow as Flow
from fstep.core.hyper import hyper as hyper
from fstep.core.messages import FallbackWarning as FallbackWarning
from fstep.core.metrics import Max as Max, Mean as Mean, Min as Min, Output as Output, Sum as Sum
from fstep.core.state import DonatedError as DonatedError, TrainState as TrainState
from fstep.core.transform import Transform as Transform
from fstep.distributed.gather import gather as gather, unshard as unshard
from fstep.distributed.world import RankError as RankError, alone as alone
from fstep.inspection.explain import (
    Explanation as Explanation,
    explain as explain,
    rewind as rewind,
)
from fstep.inspection.profile import Profile as Profile, profile as profile
from fstep.loop.bad_steps import BadSteps as BadSteps
from fstep.loop.data.devices import to_device as to_device
from fstep.loop.data.feed import Feed as Feed
from fstep.loop.data.prefetch import prefetch as prefetch
from fstep.loop.data.step_loader import StepLoader as StepLoader, StepSampler as StepSampler
from fstep.loop.early_stopping import EarlyStopping as EarlyStopping
from fstep.loop.evaluation import evaluate as evaluate
from fstep.loop.fit import fit as fit
from fstep.loop.interrupts import Interrupts as Interrupts
from fstep.loop.loggers.base import Logger as Logger, Loggers as Loggers
from fstep.loop.loggers.console import ConsoleLogger as ConsoleLogger
from fstep.loop.loggers.json_lines import JsonLinesLogger as JsonLinesLogger
from fstep.loop.loggers.tensorboard import TensorBoardLogger as TensorBoardLogger
from fstep.loop.loggers.values import Histogram as Histogram, Image as Image
from fstep.loop.loggers.wandb import WandbLogger as WandbLogger
from fstep.loop.meter import Meter as Meter
from fstep.loop.out_of_memory import RetryOutOfMemory as RetryOutOfMemory
from fstep.loop.ranking import Ranking as Ranking, rank_members as rank_members
from fstep.loop.skip_limit import SkipLimit as SkipLimit
from fstep.loop.vote import Vote as Vote
from fstep.step.apply import make_apply as make_apply
from fstep.step.batch_norm import recompute_batch_norm as recompute_batch_norm
from fstep.step.grad.per_example import clip_per_example as clip_per_example
from fstep.step.grad.sam import sam as sam
from fstep.step.grad.taps import tap as tap
from fstep.step.grad.tasks import Task as Task, Tasks as Tasks
from fstep.step.model.weights import bind as bind, state_dict as state_dict
from fstep.step.pretrained.export import save_safetensors as save_safetensors
from fstep.step.pretrained.initializers import params_on_meta as params_on_meta
from fstep.step.scan import scan as scan
from fstep.step.sweep import member as member, stack as stack, sweep as sweep
from fstep.step.token_loss import token_loss as token_loss
from fstep.transforms.accumulation import accumulate as accumulate
from fstep.transforms.averages import ema as ema, swa as swa
from fstep.transforms.clipping import (
    clip_adaptive as clip_adaptive,
    clip_by_global_norm as clip_by_global_norm,
    clip_by_value as clip_by_value,
)
from fstep.transforms.combinators import chain as chain, partition as partition, when as when
from fstep.transforms.elementwise import (
    add_noise as add_noise,
    scale_grads as scale_grads,
    zero_nonfinite as zero_nonfinite,
)
from fstep.transforms.from_torch.api import from_torch as from_torch
from fstep.transforms.guards import (
    skip_above_norm as skip_above_norm,
    skip_nonfinite as skip_nonfinite,
    skip_spikes as skip_spikes,
)
from fstep.transforms.monitors import monitor as monitor
from fstep.transforms.optimizers.adafactor import adafactor as adafactor
from fstep.transforms.optimizers.adagrad import adagrad as adagrad, rmsprop as rmsprop
from fstep.transforms.optimizers.adam import (
    adam as adam,
    adamw as adamw,
    nadam as nadam,
    radam as radam,
)
from fstep.transforms.optimizers.layerwise_decay import layerwise_decay as layerwise_decay
from fstep.transforms.optimizers.lbfgs import lbfgs as lbfgs
from fstep.transforms.optimizers.lookahead import lookahead as lookahead
from fstep.transforms.optimizers.momentum import lion as lion, sgd as sgd
from fstep.transforms.optimizers.muon import muon as muon
from fstep.transforms.optimizers.schedule_free import schedule_free_adamw as schedule_free_adamw
from fstep.transforms.optimizers.soap import soap as soap
from fstep.transforms.optimizers.trust_ratio import lamb as lamb, lars as lars
from fstep.transforms.precision import (
    master_weights as master_weights,
    stochastic_rounding as stochastic_rounding,
)
from fstep.transforms.quantize_state import quantize_state as quantize_state
from fstep.transforms.schedules.combinators import (
    in_epochs as in_epochs,
    join_schedules as join_schedules,
    warmup as warmup,
)
from fstep.transforms.schedules.cycles import (
    cosine_restarts as cosine_restarts,
    one_cycle as one_cycle,
    warmup_cosine as warmup_cosine,
    warmup_stable_decay as warmup_stable_decay,
)
from fstep.transforms.schedules.decays import (
    constant_schedule as constant_schedule,
    cosine_decay as cosine_decay,
    exponential_decay as exponential_decay,
    inverse_sqrt_decay as inverse_sqrt_decay,
    linear_schedule as linear_schedule,
    polynomial_decay as polynomial_decay,
    step_decay as step_decay,
)
from fstep.transforms.schedules.plateau import reduce_on_plateau as reduce_on_plateau
from fstep.transforms.torch_optim import (
    export_run as export_run,
    import_optimizer as import_optimizer,
    import_run as import_run,
)

if not _typing.TYPE_CHECKING:  # Type checkers go by `import name as name`.
    __all__ = [name for name, value in globals().items() if callable(value)]
    __all__ = sorted([*__all__, "metrics", "testing", "tree"])
