"""Functions of one tensor. They need no rule, since each becomes a table: see `lower.driver`."""

from ethosc.graph.model import aten
from ethosc.graph.traits import Trait, declare

# Not every release of PyTorch tags these as pointwise.
declare(
    Trait.POINTWISE,
    aten.celu.default, aten.elu.default, aten.hardshrink.default, aten.hardsigmoid.default,
    aten.hardswish.default, aten.leaky_relu.default, aten.log_sigmoid.default, aten.mish.default,
    aten.selu.default, aten.softplus.default, aten.softshrink.default, aten.threshold.default,
    aten._to_copy.default,
)  # fmt: skip
declare(
    Trait.POINTWISE | Trait.CLAMPS,
    aten.relu.default, aten.relu6.default, aten.hardtanh.default, aten.clamp.default,
    aten.clamp_min.default, aten.clamp_max.default,
)  # fmt: skip
declare(Trait.HOMOGENEOUS, aten.relu.default, aten.leaky_relu.default)
declare(Trait.STEEP, aten.sqrt.default)
declare(
    Trait.STEEP | Trait.LOGARITHM,
    aten.log.default, aten.log2.default, aten.log10.default, aten.log1p.default,
)  # fmt: skip
declare(Trait.STEEP | Trait.INVERTS, aten.reciprocal.default, aten.rsqrt.default)
