"""The methods of TFLite Micro's operator resolver that a model needs."""

from __future__ import annotations

from ethosc.errors import InputError
from ethosc.formats import tflite_micro, tflite_schema
from ethosc.formats.tflite_graphs import Graphs

DETECTION = "TFLite_Detection_PostProcess"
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
    DETECTION: "DetectionPostprocess",
    **{f"Signal{name}": name for name in _SIGNAL_OPERATORS},
}


def methods(graphs: Graphs) -> list[str]:
    """Such as AddSoftmax, for the operators of every subgraph."""
    operators = [operator for graph in graphs.all for operator in graph.operators]
    unknown = sorted({x.name for x in operators if x.is_custom} - _CUSTOM.keys())
    if missing := [*tflite_micro.missing_kernels(graphs), *unknown]:
        raise InputError(f"TFLite Micro has no kernel for {', '.join(missing)}")
    names = {x.name for x in operators}
    found = ((_CUSTOM | _IRREGULAR).get(name, name.title().replace("_", "")) for name in names)
    return [f"Add{name}" for name in sorted(found)]
