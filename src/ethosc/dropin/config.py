"""Quantization configs. They are ExecuTorch's own, and the quantizer swaps in its observers."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from executorch.backends.arm import quantizer as stock
from executorch.backends.arm.quantizer import QuantizationConfig
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantizer import QuantizationSpec

from ethosc.dropin.observers import SMALLEST_SCALE, RangeObserver, TrainingObserver
from ethosc.errors import CompileWarning, InputError
from ethosc.quantize.plan import RangeSpec

__all__ = ["QuantizationConfig"]

# The observers of ExecuTorch's configs. They enforce a minimum scale, so ethosc replaces them.
_REPLACED = (pt2e.HistogramObserver, pt2e.FusedMovingAvgObsFakeQuantize, pt2e.FakeQuantize)
_INT8_FLOOR, _INT16_FLOOR = 2**-16, 2**-12


def get_symmetric_quantization_config(
    is_per_channel: bool = True,
    is_qat: bool = False,
    is_dynamic: bool = False,
    act_qmin: int = -128,
    act_qmax: int = 127,
    weight_qmin: int = -127,
    weight_qmax: int = 127,
    eps: float | None = None,
) -> QuantizationConfig:
    """int8 activations and int8 weights."""
    config = stock.get_symmetric_quantization_config(
        is_per_channel, is_qat, is_dynamic, act_qmin, act_qmax, weight_qmin, weight_qmax,
        eps or _INT8_FLOOR,
    )  # fmt: skip
    return _checked(config)


def get_symmetric_a16w8_quantization_config(
    is_per_channel: bool = True,
    is_qat: bool = False,
    is_dynamic: bool = False,
    weight_qmin: int = -127,
    weight_qmax: int = 127,
    epsilon: float | None = None,
) -> QuantizationConfig:
    """int16 activations and int8 weights."""
    config = stock.get_symmetric_a16w8_quantization_config(
        is_per_channel, is_qat, is_dynamic, weight_qmin, weight_qmax, epsilon or _INT16_FLOOR
    )
    return _checked(config)


def get_symmetric_a8w4_quantization_config(
    is_per_channel: bool = True, is_qat: bool = True, is_dynamic: bool = False
) -> QuantizationConfig:
    """int8 activations, and weights from -7 to 7."""
    return get_symmetric_quantization_config(
        is_per_channel, is_qat, is_dynamic, weight_qmin=-7, weight_qmax=7
    )


def get_uint8_io_quantization_config(
    is_qat: bool = False, is_dynamic: bool = False, eps: float | None = None
) -> QuantizationConfig:
    """For `set_io`: the delegate takes and returns uint8."""
    return _checked(stock.get_uint8_io_quantization_config(is_qat, is_dynamic, eps or _INT8_FLOOR))


def _checked(config: Any) -> Any:
    specs = list(filter(None, (config.input_activation, config.output_activation)))
    if not specs:
        raise InputError("the config quantizes no activations, and the NPU cannot compute in float")
    for spec in specs:
        if getattr(spec, "is_dynamic", False):
            raise InputError("the NPU needs fixed ranges, so is_dynamic=True is not supported")
        if getattr(spec, "dtype", None) not in (torch.int8, torch.uint8, torch.int16):
            raise InputError(f"activations must be int8, uint8 or int16, not {spec!r}")
    low, high = getattr(config.weight, "quant_min", None), getattr(config.weight, "quant_max", None)
    if not -128 <= (low or -127) < 0 < (high or 127) <= 127:
        raise InputError(f"weights must lie within [-127, 127], not [{low}, {high}]")
    return config


def require_config(config: Any) -> Any:
    """Checks a config and returns it. None is allowed, and means float."""
    if config is None:
        return None
    if not all(hasattr(config, x) for x in ("input_activation", "output_activation", "weight")):
        raise InputError(f"expected a quantization config or None, not {config!r}")
    kind, options = _observer(activation_of(_checked(config), written=True))
    if kind in _REPLACED and options.get("eps", _INT8_FLOOR) not in (_INT8_FLOOR, _INT16_FLOOR):
        message = f"eps={options['eps']:g} has no effect: ethosc enforces no minimum scale."
        warnings.warn(message, CompileWarning, stacklevel=3)
    return config


def activation_of(config: Any, *, written: bool) -> Any:
    """The spec of a layer's output if `written`, and otherwise of its input."""
    read, result = config.input_activation, config.output_activation
    return (result or read) if written else (read or result)


def activation_spec(spec: Any, need: RangeSpec, required: Sequence[float]) -> Any:
    """Swaps in ethosc's observer. A custom one is kept, unless the tensor must become int16."""
    if need.wide and spec.dtype != torch.int16:
        dtype, low, high = torch.int16, -32767, 32767
    elif _observer(spec)[0] in _REPLACED:
        dtype, limits = spec.dtype, torch.iinfo(spec.dtype)
        low = limits.min if spec.quant_min is None else spec.quant_min
        high = limits.max if spec.quant_max is None else spec.quant_max
    else:
        return spec
    options = {"margin": need.margin, "required": tuple(required)}
    if is_qat(spec):
        observer = pt2e.FakeQuantize.with_args(observer=TrainingObserver, **options)
    else:
        observer = RangeObserver.with_args(clip=not need.whole_range, **options)
    scheme = torch.per_tensor_symmetric if dtype == torch.int16 else spec.qscheme
    return QuantizationSpec(dtype, observer, low, high, scheme or torch.per_tensor_affine)


def weight_spec(config: Any, axis: int | None) -> Any:
    """`axis` is the output channel axis, or None if no single axis indexes the output channels."""
    spec = config.weight
    usual = (pt2e.PerChannelMinMaxObserver, pt2e.MinMaxObserver, pt2e.FakeQuantize)
    if spec is None or _observer(spec)[0] not in usual:
        return replace(spec, ch_axis=axis or 0) if isinstance(spec, QuantizationSpec) else spec
    per_channel = spec.qscheme == torch.per_channel_symmetric and axis is not None
    if is_qat(spec):
        # With an averaging constant of 1, the range follows the weights exactly.
        kind = (
            pt2e.MovingAveragePerChannelMinMaxObserver
            if per_channel
            else pt2e.MovingAverageMinMaxObserver
        )
        options = {"ch_axis": axis} if per_channel else {}
        observer = pt2e.FakeQuantize.with_args(
            observer=kind, averaging_constant=1.0, eps=SMALLEST_SCALE, **options
        )
    else:
        kind = pt2e.PerChannelMinMaxObserver if per_channel else pt2e.MinMaxObserver
        observer = kind.with_args(eps=SMALLEST_SCALE)
    scheme = torch.per_channel_symmetric if per_channel else torch.per_tensor_symmetric
    low, high = max(spec.quant_min or -127, -127), spec.quant_max or 127
    return QuantizationSpec(torch.int8, observer, low, high, scheme, axis or 0)


def _observer(spec: Any) -> tuple[type, dict[str, Any]]:
    """The class of a spec's observer, and the arguments that the spec gives it."""
    maker, options = getattr(spec, "observer_or_fake_quant_ctr", object), dict[str, Any]()
    while not isinstance(maker, type):
        partial = getattr(maker, "p", None)
        maker, options = (
            getattr(partial, "func", object),
            getattr(partial, "keywords", {}) | options,
        )
    return maker, options


def is_qat(spec: Any) -> bool:
    return issubclass(_observer(spec)[0], pt2e.FakeQuantizeBase)
