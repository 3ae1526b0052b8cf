"""Names waiting to move into `fstep/__init__.py`."""

from fstep import metrics, testing
from fstep.step.batch_norm import recompute_batch_norm
from fstep.transforms.accumulation import accumulate
from fstep.transforms.averages import swa
from fstep.transforms.clipping import clip_adaptive
from fstep.transforms.guards import skip_above_norm, skip_spikes
from fstep.transforms.monitors import monitor
from fstep.transforms.rewriting import add_noise, scale_grads, zero_nonfinite

__all__ = [
    "accumulate",
    "add_noise",
    "clip_adaptive",
    "metrics",
    "monitor",
    "recompute_batch_norm",
    "scale_grads",
    "skip_above_norm",
    "skip_spikes",
    "swa",
    "testing",
    "zero_nonfinite",
]
