"""State, flow, metrics and tree helpers: what every other layer is written in."""

from fstep.core.calls import factory
from fstep.core.flow import Flow
from fstep.core.frozen import FrozenDict
from fstep.core.hyper import Number, hypers_in
from fstep.core.messages import describe, listing
from fstep.core.metrics import Max, Mean, Min, Output, Sum
from fstep.core.selectors import Selector, selected
from fstep.core.state import TrainState, evolve
from fstep.core.transform import Tensors, Transform
