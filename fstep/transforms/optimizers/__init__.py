"""Optimizers, a module for each family. `driver` holds the bookkeeping that they share."""

from fstep.transforms.optimizers.adams import adam, adamw, nadam, radam
from fstep.transforms.optimizers.averaging import lookahead, schedule_free_adamw
from fstep.transforms.optimizers.layers import layerwise_decay
from fstep.transforms.optimizers.matrices import adafactor, muon
from fstep.transforms.optimizers.momentum import lion, sgd
from fstep.transforms.optimizers.squares import adagrad, rmsprop
from fstep.transforms.optimizers.trust import lamb, lars

__all__ = [
    "adafactor",
    "adagrad",
    "adam",
    "adamw",
    "lamb",
    "lars",
    "layerwise_decay",
    "lion",
    "lookahead",
    "muon",
    "nadam",
    "radam",
    "rmsprop",
    "schedule_free_adamw",
    "sgd",
]
