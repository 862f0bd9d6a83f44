"""The methods of TFLite Micro's operator resolver that a model needs."""

from __future__ import annotations

from ethosc.errors import InputError
from ethosc.formats import tflite_schema
from ethosc.formats.program import Program

_IRREGULAR = {
    "BATCH_MATMUL": "BatchMatMul",
    "CUMSUM": "CumSum",
    "PADV2": "PadV2",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
}
"""The method for any other built-in operator is its name in title case."""
_SIGNAL_OPERATORS = (
    "Delay", "Energy", "FftAutoScale", "FilterBank", "FilterBankLog", "FilterBankSquareRoot",
    "FilterBankSpectralSubtraction", "Framer", "Irfft", "OverlapAdd", "PCAN", "Rfft", "Stacker",
    "Window",
)  # fmt: skip
_CUSTOM = {
    tflite_schema.OPERATOR_NAME: "EthosU",
    "CIRCULAR_BUFFER": "CircularBuffer",
    "TFLite_Detection_PostProcess": "DetectionPostprocess",
    **{f"Signal{name}": name for name in _SIGNAL_OPERATORS},
}


def methods(program: Program) -> list[str]:
    """Such as AddSoftmax, for the operators of every subgraph."""
    found = {_CUSTOM[tflite_schema.OPERATOR_NAME]}
    if program.cpu_operators:
        # This needs the `tflite` extra, as simulating those operators does.
        from ethosc.formats import tflite_model

        model = tflite_model.unpack(program.content)
        for operator in (each for graph in model.subgraphs for each in graph.operators):
            name = tflite_model.operator_name(model, operator)
            if not tflite_model.is_custom(model, operator):
                found.add(_IRREGULAR.get(name, name.title().replace("_", "")))
            elif name in _CUSTOM:
                found.add(_CUSTOM[name])
            else:
                raise InputError(f"TFLite Micro has no kernel for the custom operator {name!r}")
    return [f"Add{name}" for name in sorted(found)]
