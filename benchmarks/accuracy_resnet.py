"""A pretrained ResNet-18 on unseen photograph crops, from ethosc and from ExecuTorch's Arm backend.

Run `python -m benchmarks.accuracy_resnet`. It downloads the weights from huggingface.co.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

import ethosc
from benchmarks.cases.case import Samples
from benchmarks.cases.pretrained import PRETRAINED
from benchmarks.flows import executorch
from benchmarks.targets import MAIN, TARGETS
from ethosc.runtime import LoadedModel

CASE = PRETRAINED["net/resnet18_pretrained"]
UNSEEN = 50


def figures(pte: bytes, unseen: Samples, wanted: np.ndarray) -> str:
    loaded = LoadedModel(pte)
    actual = np.concatenate([loaded.run([x.numpy()])[0] for (x,) in unseen])
    sqnr = 10 * np.log10(np.square(wanted).sum() / np.square(actual - wanted).sum())
    agreed = (actual.argmax(axis=1) == wanted.argmax(axis=1)).sum()
    return f"{sqnr:.1f} dB | {agreed} of {len(unseen)} | {len(pte) / 2**20:.2f} MiB"


@torch.no_grad()
def main() -> None:
    model, crops = replace(CASE, samples=CASE.samples + UNSEEN).build()
    calibration, unseen = crops[: CASE.samples], crops[CASE.samples :]
    if any(torch.equal(x, y) for (x,) in calibration for (y,) in unseen):
        raise SystemExit("A calibration crop was drawn again among the unseen ones.")
    wanted = np.concatenate([model(*crop)[0].numpy() for crop in unseen])
    exported = torch.export.export(model, calibration[0])

    def ours(weight_loss: float | None) -> bytes:
        options = {"precision": "int8", "weight_loss": weight_loss, "require_npu": True}
        return ethosc.compile(exported, calibration, MAIN, *TARGETS[MAIN], **options).pte

    flows: dict[str, Callable[[], bytes]] = {
        "ethosc": lambda: ours(None),
        "ethosc, `weight_loss=0`": lambda: ours(0),
        "ExecuTorch's Arm backend": lambda: executorch.build(exported, calibration, MAIN),
    }
    rows = [f"| {name} | {figures(flow(), unseen, wanted)} |" for name, flow in flows.items()]
    print("| Flow | SQNR | Same top-1 as float | File |", "|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
