"""Rewrites MediaPipe's custom operators as builtins, which both LiteRT and the NPU can run.

An operator with no equivalent in builtins is left unchanged. The options of these operators are C
structs of ints.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ethosc.formats import tflite_model
from ethosc.formats.tflite_model import Assembly, Encoding

# The padding codes of TFLite's C API, which differ from those of its schema.
_SAME, _VALID = 1, 2
# MaxPoolingWithArgmax2D returns each index as a float, with this offset added.
_INDEX_OFFSET = 0.1


def replace_custom_operators(model: Any) -> None:
    editor = _Editor(model)
    operators, editor.main.operators = editor.main.operators, []
    for operator in operators:
        spell = _SPELLINGS.get(tflite_model.operator_name(model, operator))
        given = [] if operator.customOptions is None else operator.customOptions
        options = np.frombuffer(bytes(given[: len(given) // 4 * 4]), "<i4").tolist()
        tensors = (editor.main.tensors[i] for i in (*operator.inputs, *operator.outputs))
        is_float = spell and all(Encoding.of(x).dtype == "float32" for x in tensors)
        if not (spell and is_float and spell(editor, operator.inputs, operator.outputs, options)):
            editor.main.operators.append(operator)


class _Editor(Assembly):
    """Adds to the main graph of an existing model."""

    def __init__(self, model: Any) -> None:
        self.model, self.main = model, model.subgraphs[0]
        self.taps: dict[int, int] = {}
        """Maps each pool's tensor of float indices to the tensor that holds them as integers."""

    def shape(self, index: int) -> list[int]:
        return self.main.tensors[index].shape

    def constant(self, values: Any, dtype: str = "int32") -> int:
        array = np.asarray(values, dtype)
        return self.add_tensor(Encoding(dtype).tensor("", array.shape), array.tobytes())

    def step(
        self, name: str, inputs: list[int], shape: Sequence[int], dtype: str = "float32",
        **options: Any,
    ) -> int:  # fmt: skip
        """Adds an operator, and a tensor for its result."""
        label = f"{tflite_model.name_of(self.main.tensors[inputs[0]])}/{name.lower()}"
        result = self.add_tensor(Encoding(dtype).tensor(label, shape))
        self.add_operator(name, inputs, [result], **options)
        return result

    def reshaped(self, x: int, shape: Sequence[int], dtype: str = "float32") -> int:
        return self.step("RESHAPE", [x, self.constant(shape)], shape, dtype)


def _transposed_convolution(
    editor: _Editor, inputs: list[int], outputs: list[int], options: list[int]
) -> bool:
    if (len(inputs), len(outputs)) != (3, 1) or len(options) < 3 or min(options[1:3]) < 1:
        return False
    (x, weights, bias), (padding, across, down) = inputs, options[:3]
    if len(editor.shape(x)) != 4 or len(editor.shape(weights)) != 4:
        return False
    (batch, *sizes, _), (channels, *kernel, _) = editor.shape(x), editor.shape(weights)
    axes = list(zip(sizes, kernel, (down, across), strict=True))
    whole = [batch, *(stride * (size - 1) + k for size, k, stride in axes), channels]
    cut = [max(k - (size - 1) % stride - 1, 0) * (padding == _SAME) for size, k, stride in axes]
    operands = [editor.constant(whole), weights, x, bias]
    how = {"padding": schema.Padding.VALID, "strideW": across, "strideH": down}
    if not any(cut):
        editor.add_operator("TRANSPOSE_CONV", operands, outputs, **how)
        return True
    starts, kept = [0, cut[0] // 2, cut[1] // 2, 0], np.subtract(whole, [0, *cut, 0])
    result = editor.step("TRANSPOSE_CONV", operands, whole, **how)
    editor.add_operator("SLICE", [result, editor.constant(starts), editor.constant(kept)], outputs)
    return True


def _side(options: list[int]) -> int:
    """The side of a pool's window, if that is a square whose stride equals its side.

    Otherwise 0.
    """
    is_tiled = len(options) > 5 and options[0] in (_SAME, _VALID) and len(set(options[1:5])) == 1
    return max(options[1], 0) if is_tiled else 0


def _pool_with_indices(
    editor: _Editor, inputs: list[int], outputs: list[int], options: list[int]
) -> bool:
    side = _side(options)
    if not side or (len(inputs), len(outputs)) != (1, 2) or len(editor.shape(inputs[0])) != 4:
        return False
    batch, height, width, channels = editor.shape(inputs[0])
    if height % side or width % side:
        return False
    pool = editor.add_operator("MAX_POOL_2D", inputs, outputs[:1])
    pool.builtinOptionsType = schema.BuiltinOptions.Pool2DOptions
    pool.builtinOptions = how = schema.Pool2DOptionsT()
    how.strideW = how.strideH = how.filterWidth = how.filterHeight = side
    how.fusedActivationFunction = options[5]
    grid = [batch, height // side, width // side]
    cells, shape = math.prod(grid), [*grid, channels]
    windows = editor.step("SPACE_TO_DEPTH", inputs, [*grid, side**2 * channels], blockSize=side)
    windows = editor.reshaped(windows, [cells, side**2, channels])
    taps = editor.taps[outputs[1]] = editor.step(
        "ARG_MAX", [windows, editor.constant([1])], [cells, channels], "int32",
        outputType=schema.TensorType.INT32,
    )  # fmt: skip
    floats = editor.reshaped(editor.step("CAST", [taps], [cells, channels]), shape)
    editor.add_operator("ADD", [floats, editor.constant([_INDEX_OFFSET], "float32")], outputs[1:])
    return True


def _unpool(editor: _Editor, inputs: list[int], outputs: list[int], options: list[int]) -> bool:
    side = _side(options)
    if not side or (len(inputs), len(outputs)) != (2, 1) or len(editor.shape(inputs[0])) != 4:
        return False
    (x, indices), (*grid, channels) = inputs, editor.shape(inputs[0])
    if (taps := editor.taps.get(indices)) is None:
        taps = editor.step("CAST", [indices], [*grid, channels], "int32")
    rows, windows = ([math.prod(grid), count, channels] for count in (1, side**2))
    every_tap = editor.constant(np.arange(side**2).reshape(1, -1, 1))
    chosen = editor.step(
        "EQUAL", [editor.reshaped(taps, rows, "int32"), every_tap], windows, "bool"
    )
    zero = editor.constant([0], "float32")
    placed = editor.step("SELECT_V2", [chosen, editor.reshaped(x, rows), zero], windows)
    placed = editor.reshaped(placed, [*grid, side**2 * channels])
    editor.add_operator("DEPTH_TO_SPACE", [placed], outputs, blockSize=side)
    return True


_SPELLINGS: dict[str, Callable[[_Editor, list[int], list[int], list[int]], bool]] = {
    "Convolution2DTransposeBias": _transposed_convolution,
    "MaxPoolingWithArgmax2D": _pool_with_indices,
    "MaxUnpooling2D": _unpool,
}
