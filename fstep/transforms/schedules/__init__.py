"""Functions from a count of updates to a rate, and a rate that follows a metric."""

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
from fstep.transforms.schedules.joining import in_epochs, join_schedules, warmup
from fstep.transforms.schedules.plateau import reduce_on_plateau

__all__ = [
    "constant_schedule",
    "cosine_decay",
    "cosine_restarts",
    "exponential_decay",
    "in_epochs",
    "inverse_sqrt_decay",
    "join_schedules",
    "linear_schedule",
    "one_cycle",
    "polynomial_decay",
    "reduce_on_plateau",
    "step_decay",
    "warmup",
    "warmup_cosine",
    "warmup_stable_decay",
]
