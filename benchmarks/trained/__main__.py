"""Scores trained models in float, from ethosc and from ExecuTorch's Arm backend.

Run `python -m benchmarks.trained DATA`. docs/accuracy-figures.md says how to fill that folder.
"""

import argparse
import copy
import functools
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import ethosc
from benchmarks import isolate
from benchmarks.flows import executorch
from benchmarks.store import Row
from benchmarks.targets import MAIN, TARGETS
from benchmarks.trained import language, speech, vision
from benchmarks.trained.task import Run, Task, in_float
from ethosc.runtime import LoadedModel

TASKS = {
    load.__name__: load
    for load in (
        vision.mtcnn_onet,
        vision.ppocr_direction,
        vision.ppocr_recogniser,
        speech.silero_vad,
        speech.keywords,
        speech.voice_encoder,
        speech.whisper_encoder,
        language.smollm2_step,
    )
}


def compiled(task: Task, **options: Any) -> tuple[Run, Row]:
    result = ethosc.compile(task.model, task.calibration, MAIN, *TARGETS[MAIN], **options)
    loaded, report = LoadedModel(result.pte), result.report

    def run(*inputs: torch.Tensor) -> list[torch.Tensor]:
        return list(map(torch.tensor, loaded.run([x.numpy() for x in inputs])))

    return run, {"cycles": report.cycles, "wholly on the NPU": report.fully_delegated}


def stock(task: Task) -> tuple[Run, Row]:
    """Its quantized graph in PyTorch, which has a score even where it cannot be lowered."""
    if isinstance(task.model, Path):
        raise ValueError("it does not read ONNX")
    exported = torch.export.export(task.model, task.calibration[0])
    initial = copy.deepcopy(dict(task.model.named_buffers()))
    model = executorch.quantized(exported, task.calibration, executorch.spec_for(MAIN))
    for name, buffer in model.named_buffers():
        # Calibration has changed any state.
        buffer.copy_(initial.get(name, buffer))
    return in_float(model), {}


FLOWS = {
    "float": lambda task: (in_float(task.model), {}),
    "ethosc": compiled,
    "int8": functools.partial(compiled, precision="int8"),
    "executorch": stock,
}


@torch.no_grad()
def scored(task: Task, flow: str) -> Row:
    run, costs = FLOWS[flow](replace(task, model=copy.deepcopy(task.model)))
    return {"score": round(task.score(run), 3), **costs}


def measure(name: str, flows: list[str], data: Path, _: Path) -> Row:
    torch.manual_seed(0)
    task, row = TASKS[name](data), {}
    for flow in flows:
        try:
            row[flow] = scored(task, flow)
        except Exception as error:
            row[flow] = f"{type(error).__name__}: {error}"[:200]
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--flows", nargs="+", choices=FLOWS, default=list(FLOWS))
    given = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    jobs = {x: functools.partial(measure, x, given.flows, given.data) for x in given.models}
    for name, row in isolate.run(jobs):
        print(name, row, flush=True)


if __name__ == "__main__":
    main()
