"""Quantization settings. ExecuTorch's own config objects have the same fields, and work too."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantizer import QuantizationSpec

from ethosc.dropin.observers import SMALLEST_SCALE, RangeObserver, TrainingObserver
from ethosc.errors import InputError
from ethosc.quantize.plan import RangeSpec

# What ExecuTorch's configs use by default. Both put a floor under scales, so ours stand in.
_REPLACED = (pt2e.HistogramObserver, pt2e.FusedMovingAvgObsFakeQuantize)


@dataclass(frozen=True)
class QuantizationConfig:
    input_activation: Any
    output_activation: Any
    weight: Any
    bias: Any = None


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
    """int8 activations and int8 weights. `eps` is accepted, but no scale has a floor."""
    activation = _activation(torch.int8, act_qmin, act_qmax, is_qat, is_dynamic)
    return QuantizationConfig(
        activation, activation, _weight(is_per_channel, is_qat, weight_qmin, weight_qmax)
    )


def get_symmetric_a16w8_quantization_config(
    is_per_channel: bool = True,
    is_qat: bool = False,
    is_dynamic: bool = False,
    weight_qmin: int = -127,
    weight_qmax: int = 127,
    epsilon: float | None = None,
) -> QuantizationConfig:
    """int16 activations and int8 weights. `epsilon` is accepted, but no scale has a floor."""
    activation = _activation(torch.int16, -32767, 32767, is_qat, is_dynamic)
    return QuantizationConfig(
        activation, activation, _weight(is_per_channel, is_qat, weight_qmin, weight_qmax)
    )


def _activation(
    dtype: torch.dtype, low: int, high: int, is_qat: bool, is_dynamic: bool = False, **options: Any
) -> Any:
    if is_dynamic:
        raise InputError("the NPU needs fixed ranges, so is_dynamic=True is not supported")
    scheme = torch.per_tensor_affine if dtype == torch.int8 else torch.per_tensor_symmetric
    if is_qat:
        observer = pt2e.FakeQuantize.with_args(
            observer=TrainingObserver, margin=options.get("margin", 0.0)
        )
    else:
        observer = RangeObserver.with_args(**options)
    return QuantizationSpec(dtype, observer, low, high, scheme)


def _weight(is_per_channel: bool, is_qat: bool, low: int, high: int, axis: int = 0) -> Any:
    if not -127 <= low < 0 < high <= 127:
        raise InputError(f"weights must lie within [-127, 127], not [{low}, {high}]")
    if is_qat:
        # With a constant of 1, the range follows the weights exactly.
        kind = (
            pt2e.MovingAveragePerChannelMinMaxObserver
            if is_per_channel
            else pt2e.MovingAverageMinMaxObserver
        )
        options = {"ch_axis": axis} if is_per_channel else {}
        observer = pt2e.FakeQuantize.with_args(
            observer=kind, averaging_constant=1.0, eps=SMALLEST_SCALE, **options
        )
    else:
        kind = pt2e.PerChannelMinMaxObserver if is_per_channel else pt2e.MinMaxObserver
        observer = kind.with_args(eps=SMALLEST_SCALE)
    scheme = torch.per_channel_symmetric if is_per_channel else torch.per_tensor_symmetric
    return QuantizationSpec(torch.int8, observer, low, high, scheme, axis)


def _observer_class(spec: Any) -> type:
    maker = getattr(spec, "observer_or_fake_quant_ctr", object)
    while not isinstance(maker, type):
        maker = getattr(getattr(maker, "p", None), "func", object)
    return maker


def _is_qat(spec: Any) -> bool:
    return issubclass(_observer_class(spec), pt2e.FakeQuantizeBase)


def require_config(config: Any) -> Any:
    """None means float."""
    if config is not None and not all(hasattr(config, x) for x in ("input_activation", "weight")):
        raise InputError(f"expected a quantization config or None, not {config!r}")
    if config is not None and getattr(config.input_activation, "is_dynamic", False):
        raise InputError("the NPU needs fixed ranges, so dynamic quantization is not supported")
    return config


def is_wide(config: Any) -> bool:
    return bool(activation_of(config).dtype == torch.int16)


def activation_of(config: Any) -> Any:
    return config.output_activation or config.input_activation


def activation_spec(config: Any, need: RangeSpec, *, is_state: bool = False) -> Any:
    """An observer of the user's own choice is kept, unless the tensor must be wider."""
    spec = activation_of(config)
    options: dict[str, Any] = {
        "margin": need.margin,
        "clip": not need.whole_range,
        "restores": is_state,
    }
    if need.wide and not is_wide(config):
        return _activation(torch.int16, -32767, 32767, _is_qat(spec), **options)
    if spec.dtype in (torch.int8, torch.int16) and _observer_class(spec) in (
        *_REPLACED,
        RangeObserver,
        pt2e.FakeQuantize,
    ):
        return _activation(spec.dtype, spec.quant_min, spec.quant_max, _is_qat(spec), **options)
    return spec


def weight_spec(config: Any, axis: int | None) -> Any:
    """`axis` is that of the output channels, or None if they do not have one of their own."""
    spec = config.weight
    usual = (pt2e.PerChannelMinMaxObserver, pt2e.MinMaxObserver, pt2e.FakeQuantize)
    if spec is None or _observer_class(spec) not in usual:
        return spec and replace(spec, ch_axis=axis or 0)
    per_channel = spec.qscheme == torch.per_channel_symmetric and axis is not None
    return _weight(per_channel, _is_qat(spec), max(spec.quant_min, -127), spec.quant_max, axis or 0)
