"""Sends random models through ONNX. Each import is checked against ONNX Runtime, then compiled."""

import argparse
import io
import multiprocessing
import sys
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
import torch
from fuzz_models import tally
from onnx_models import imported, run_original
from random_models import FAMILIES, draw_case
from torch.utils._pytree import tree_leaves
from witness import check_each_op, outputs_of, quant_for

import ethosc
from ethosc.lower.registry import is_supported
from ethosc.messages import quiet, summary
from ethosc.pipeline.options import Options
from ethosc.pipeline.stages import build
from ethosc.target import resolve
from ethosc.tune import Goal

# None stands for the exporter that is built on torch.export. The others trace TorchScript.
OPSETS = (11, 13, 17, 20, None)


def drawn(seed):
    """An ONNX file has no state of its own, and TorchScript's exporter no complex numbers."""
    opset = OPSETS[seed % len(OPSETS)]
    left_out = {"memory", "spectra"} if opset else {"memory"}
    return draw_case(seed, [name for name in FAMILIES if name not in left_out]), opset


def exported(seed):
    """With every dimension open, if it is traced, so that shapes are computed in the graph."""
    case, opset = drawn(seed)
    sample = case.samples[0]
    names = [f"x{index}" for index in range(len(sample))]
    with quiet():
        if opset is None:
            return torch.onnx.export(case.module, sample, input_names=names).model_proto
        axes = {name: [0] for name in names}
        try:
            torch.onnx.export(
                case.module, sample, file := io.BytesIO(), input_names=names, dynamic_axes=axes,
                opset_version=opset, dynamo=False,
            )  # fmt: skip
        except Exception as error:
            # The exporter's own errors hold graphs, which cannot leave the process.
            raise ValueError(summary(error)) from None
    return onnx.load_from_string(file.getvalue())


def exported_apart(seed):
    """TorchScript's exporter crashes the process on some einsums."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(exported, seed).result()


def outcome(seed, compiles=True):
    """How the case ends, if it ends well. A wrong result or a crash raises."""
    case, opset = drawn(seed)
    try:
        model = exported_apart(seed) if opset else exported(seed)
        kept = [int(x.name[1:]) for x in model.graph.input]
        samples = [tuple(sample[index] for index in kept) for sample in case.samples]
        wanted = run_original(model, *(x.numpy() for x in samples[1]))
    except Exception as error:
        return "not exported", summary(error)
    try:
        source = imported(model, samples[0])
    except ethosc.Error as error:
        return "refused", str(error)
    eager = tree_leaves(case.module(*(x.clone() for x in case.samples[1])))
    for result, original, own in zip(source.model.run(samples[1]), wanted, eager, strict=True):
        assert result.shape == original.shape
        size = np.abs(original[np.isfinite(original)].astype(float)).max(initial=0)
        close = np.isclose(result.numpy(), original, 0, 2e-3 * size + 1e-4, equal_nan=True)
        if not result.is_floating_point() and own.shape == original.shape:
            # Where the two witnesses pick different indices, the choice is rounding noise.
            close |= own.numpy() != original
        # Another order of float operations may tip a comparison.
        assert (~close).sum() <= original.size // 200, f"{(~close).sum()} of {original.size} differ"
    if not compiles:
        left = {str(x.origin) for x in source.model.calls if x.inputs and not is_supported(x.op)}
        return "split" if left else "imported", "; ".join(sorted(left))
    options = Options(resolve(case.target), Goal(tunes=False), quant=quant_for(case.wide))
    try:
        result = build(source, samples, options, [])
    except ethosc.Error as error:
        if "fault in ethosc" in str(error):
            raise
        return "refused", str(error)
    outputs_of(result, case.target, samples[1:])
    with torch.no_grad():
        check_each_op(result, case.target, samples[0])
    fallbacks = "; ".join(f"{x.place.op}: {x.reason}" for x in result.report.fallbacks)
    return "split" if fallbacks else "delegated", fallbacks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--import-only", action="store_true", help="do not compile")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    def attempt(seed):
        try:
            return outcome(seed, not arguments.import_only)
        except Exception as error:
            case, _ = drawn(seed)
            return "FAILED", f"{case}\n{''.join(traceback.format_exception(error, limit=-3))}"

    return tally(attempt, range(arguments.first, arguments.first + arguments.count))


if __name__ == "__main__":
    sys.exit(main())
