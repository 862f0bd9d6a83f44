"""`ethosc compile`: `ethosc.compile` with files in and out."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import ethosc
from ethosc.cli import terminal
from ethosc.cli.arguments import (
    InputShape,
    InputValue,
    Json,
    Mean,
    ModelArgument,
    Std,
    example_inputs,
    finite,
    numbers,
)
from ethosc.cli.outputs import Outputs
from ethosc.cli.paths import model_file, require_existing
from ethosc.cli.process import load_compiler
from ethosc.errors import CompileError, InputError
from ethosc.pipeline.units import byte_count, seconds
from ethosc.report.plain import plain
from ethosc.report.wording import size
from ethosc.target import resolve

_TARGET, _SPEED, _ACCURACY = "Target", "Speed and memory", "Accuracy"
_IO, _HEADER = "Inputs and outputs", "C header"


class Io(StrEnum):
    FLOAT = "float"
    INT8 = "int8"
    INT16 = "int16"


class Optimise(StrEnum):
    PERFORMANCE = "performance"
    SIZE = "size"


class Precision(StrEnum):
    AUTO = "auto"
    INT8 = "int8"
    INT16 = "int16"


class LayoutFlag(StrEnum):
    MODEL = "model"
    NCHW = "nchw"
    NHWC = "nhwc"


class PixelType(StrEnum):
    UINT8 = "uint8"
    INT8 = "int8"


class Resize(StrEnum):
    CROP = "crop"
    LETTERBOX = "letterbox"
    STRETCH = "stretch"


class Wrap(StrEnum):
    PTE = "pte"
    TFLITE = "tflite"
    DRIVER = "driver"


def _option(panel: str | None, text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, case_sensitive=False, **settings)


def compile(
    model: ModelArgument,
    output: Annotated[
        list[Path],
        _option(None, "A .pte, .tflite or .h. May be repeated.", "--output", "-o", metavar="OUT"),
    ],
    calibration: Annotated[
        Path | None,
        _option(
            None, "Typical inputs: a .npy, .npz, .pt, .wav, .csv, image or folder.", metavar="DATA"
        ),
    ] = None,
    target: Annotated[
        str | None,
        _option(_TARGET, "The NPU. The default is ethos-u55-128.", "--target", "-t", metavar="NPU"),
    ] = None,
    board: Annotated[
        str | None,
        _option(_TARGET, "A preset from 'ethosc targets'. Flags override it.", metavar="NAME"),
    ] = None,
    system_config: Annotated[
        str | None, _option(_TARGET, "A system configuration in vela.ini.", metavar="NAME")
    ] = None,
    memory_mode: Annotated[
        str | None, _option(_TARGET, "A memory mode in vela.ini.", metavar="NAME")
    ] = None,
    config: Annotated[Path | None, _option(_TARGET, "A vendor's vela.ini.", metavar="FILE")] = None,
    optimise: Annotated[
        Optimise, _option(_SPEED, "Favour speed, or the least SRAM.")
    ] = Optimise.PERFORMANCE,
    sram_budget: Annotated[
        str | None, _option(_SPEED, "The most SRAM to use, such as 256KiB.", metavar="SIZE")
    ] = None,
    time_budget: Annotated[
        str | None,
        _option(
            _SPEED, "Be as accurate as possible within this time, such as 8ms.", metavar="TIME"
        ),
    ] = None,
    require_npu: Annotated[
        bool, _option(_SPEED, "Fail if any operator would run on the CPU.", "--require-npu")
    ] = False,
    no_reschedule: Annotated[
        bool, _option(_SPEED, "Do not reschedule Vela's command stream.", "--no-reschedule")
    ] = False,
    runtime_weights: Annotated[
        bool,
        _option(_SPEED, "Experimental: faster attention on the U55 and U65.", "--runtime-weights"),
    ] = False,
    precision: Annotated[
        Precision, _option(_ACCURACY, "The type of the activations. auto mixes int8 and int16.")
    ] = Precision.AUTO,
    int16: Annotated[
        list[str] | None,
        _option(
            _ACCURACY, "Run this module path or class in int16. May be repeated.", metavar="MODULE"
        ),
    ] = None,
    in_float: Annotated[
        list[str] | None,
        _option(
            _ACCURACY,
            "Run this module path or class on the CPU, in float. May be repeated.",
            "--float",
            metavar="MODULE",
        ),
    ] = None,
    min_sqnr: Annotated[
        float | None,
        _option(
            _ACCURACY, "Move layers to int16 to reach this SQNR.", metavar="DB", callback=finite
        ),
    ] = None,
    weight_loss: Annotated[
        float | None,
        _option(_ACCURACY, "SQNR to trade for smaller, faster weights.", metavar="DB", min=0),
    ] = None,
    no_exact: Annotated[
        bool,
        _option(
            _ACCURACY,
            "For speed, let a quantized .tflite round differently from the reference kernels.",
            "--no-exact",
        ),
    ] = False,
    ranges: Annotated[
        list[str] | None,
        _option(
            _ACCURACY,
            "Set the range at which an input, output or state saturates. May be repeated.",
            metavar="NAME=LOW,HIGH",
        ),
    ] = None,
    strict: Annotated[
        bool, _option(_ACCURACY, "Fail, and write nothing, if there is any warning.", "--strict")
    ] = False,
    no_verify: Annotated[
        bool, _option(_ACCURACY, "Skip the bit-exact check of the compiled model.", "--no-verify")
    ] = False,
    io: Annotated[Io, _option(_IO, "The type of a .pte's inputs and outputs.")] = Io.FLOAT,
    input_layout: Annotated[
        LayoutFlag, _option(_IO, "The layout of image inputs. nhwc interleaves the channels.")
    ] = LayoutFlag.MODEL,
    output_layout: Annotated[
        LayoutFlag, _option(_IO, "The layout of 4-D outputs. nhwc interleaves the channels.")
    ] = LayoutFlag.MODEL,
    split_outputs: Annotated[
        bool,
        _option(_IO, "Return each part of a concatenated output separately.", "--split-outputs"),
    ] = False,
    end_at: Annotated[
        list[str] | None,
        _option(
            _IO, "End an ONNX or .tflite model at this tensor. May be repeated.", metavar="TENSOR"
        ),
    ] = None,
    pixels: Annotated[
        PixelType | None,
        _option(
            _IO, "Take 8-bit pixels (uint8 by default), and apply --mean and --std on the NPU."
        ),
    ] = None,
    bgr: Annotated[
        bool,
        _option(_IO, "The model expects BGR. The compiled model and the data stay RGB.", "--bgr"),
    ] = False,
    resize: Annotated[
        Resize | None, _option(_IO, "How images are fitted to the input. The default is crop.")
    ] = None,
    sample_rate: Annotated[
        int | None, _option(_IO, "Resample sound files to this rate.", metavar="HZ", min=1)
    ] = None,
    mean: Mean = None,
    std: Std = None,
    input_shape: InputShape = None,
    input_value: InputValue = None,
    state: Annotated[
        list[str] | None,
        _option(
            _IO,
            "Give an input and the output that feeds it the same scale. May be repeated.",
            metavar="INPUT=OUTPUT",
        ),
    ] = None,
    wrap: Annotated[
        Wrap | None,
        _option(_HEADER, "The format inside the header. driver needs only Arm's driver."),
    ] = None,
    section: Annotated[
        str | None, _option(_HEADER, "The linker section of the model's array.", metavar="NAME")
    ] = None,
    test_vector: Annotated[
        bool, _option(_HEADER, "Add an input and its simulated output.", "--test-vector")
    ] = False,
    report: Annotated[
        Path | None,
        _option(None, "Write an HTML report on time, memory and error.", metavar="FILE.html"),
    ] = None,
    keep: Annotated[
        Path | None, _option(None, "Keep the IR, the TOSA and Vela's results.", metavar="DIR")
    ] = None,
    as_json: Json = False,
) -> None:
    """Compile a PyTorch, .tflite or ONNX model for an Ethos-U NPU."""
    outputs = Outputs(output, report, keep, section, test_vector, wrap and wrap.value)
    outputs.check([path for path in (model_file(model), calibration, config) if path])
    # Check these now, because the compiler spends seconds importing torch before it checks them.
    resolve(target, system_config, memory_mode, config, board)
    means, stds, pairs = numbers("--mean", mean), numbers("--std", std), _pairs(state or [])
    byte_count("the SRAM budget", sram_budget)
    seconds("the time budget", time_budget)
    stated = _ranges(ranges or [])
    example = example_inputs(model, input_shape, input_value)
    require_existing(model_file(model), calibration)
    by_module: dict[str | type, str] = {"": precision.value}
    by_module.update(dict.fromkeys(int16 or [], "int16") | dict.fromkeys(in_float or [], "float"))

    with terminal.working() as progress:
        load_compiler()
        result = ethosc.compile(
            model,
            calibration,
            target,
            system_config,
            memory_mode,
            config,
            io.value,
            board=board,
            example_inputs=example,
            optimise=optimise.value,
            sram_budget=sram_budget,
            runtime=outputs.runtimes,
            precision=by_module,
            min_sqnr=min_sqnr,
            time_budget=time_budget,
            weight_loss=weight_loss,
            exact=not no_exact,
            ranges=stated,
            input_layout=input_layout.value,
            output_layout=output_layout.value,
            split_outputs=split_outputs,
            end_at=end_at,
            pixels=pixels.value if pixels else False,
            bgr=bgr,
            resize=resize and resize.value,
            sample_rate=sample_rate,
            mean=means,
            std=stds,
            state=pairs,
            require_npu=require_npu,
            reschedule=not no_reschedule,
            runtime_weights=runtime_weights,
            verify=not no_verify,
            progress=progress,
        )
        if strict and (found := result.report.all_warnings):
            lines = ["--strict makes these warnings errors, so nothing was written:", *found]
            raise CompileError("\n  ".join(lines))
        written = outputs.write(result)
    if as_json:
        terminal.show_json(result.report.to_dict())
    else:
        lines = [plain(f"Wrote {path} ({size(count)})") for path, count in written.items()]
        lines += [plain(f"Kept the intermediate files in {keep}")] if keep else []
        terminal.show("\n".join([str(result.report), "", *lines]))


def _ranges(texts: list[str]) -> dict[str, tuple[float, float]]:
    ranges = {}
    for text in texts:
        name, _, ends = text.rpartition("=")
        try:
            low, high = map(float, ends.split(","))
        except ValueError:
            name = ""
        if not name:
            raise InputError(f"--ranges takes NAME=LOW,HIGH, such as output0=-8,8, not {text!r}")
        ranges[name] = low, high
    return ranges


def _pairs(texts: list[str]) -> dict[str | int, str | int]:
    pairs: dict[str | int, str | int] = {}
    for text in texts:
        source, _, result = (part.strip() for part in text.partition("="))
        if not source or not result:
            raise InputError(f"--state takes INPUT=OUTPUT, such as h=1, not {text!r}")
        if pairs.setdefault(source, result) != result:
            raise InputError(f"--state gives the input {source!r} two outputs")
    return pairs
