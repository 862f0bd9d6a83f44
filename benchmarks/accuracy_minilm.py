"""The six encoder layers of all-MiniLM-L6-v2, at each precision.

Run `python -m benchmarks.accuracy_minilm`. It downloads the weights from huggingface.co.
"""

import argparse
import random
import re
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

import ethosc
from benchmarks.targets import MAIN, TARGETS
from ethosc.runtime import LoadedModel

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TOKENS = 32
PASSAGES = 16  # For calibration, and as many again to judge by.


class Encoder(nn.Module):
    """From embeddings to hidden states. Every passage fills the window, so there is no mask."""

    def __init__(self, bert: nn.Module) -> None:
        super().__init__()
        self.encoder = bert.encoder

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.encoder(embeddings).last_hidden_state


def passages() -> list[str]:
    """The paragraphs of plain prose in Python's built-in language reference, shuffled."""
    blocks = (block for page in topics.values() for block in page.split("\n\n"))
    paragraphs = {" ".join(block.split()) for block in blocks}
    prose = sorted(text for text in paragraphs if re.match(r"[A-Z]([\w,.;()-]+ ){24}", text))
    random.Random(0).shuffle(prose)
    return prose


def embedded(bert: nn.Module) -> list[Tensor]:
    tokens = AutoTokenizer.from_pretrained(NAME)(passages(), truncation=True, max_length=TOKENS)
    full = [ids for ids in tokens["input_ids"] if len(ids) == TOKENS]
    if len(full) < 2 * PASSAGES:
        raise SystemExit(f"Only {len(full)} passages have {TOKENS} tokens.")
    return [bert.embeddings(torch.tensor([ids])) for ids in full[: 2 * PASSAGES]]


def figures(pte: bytes, unseen: list[Tensor], wanted: Tensor) -> str:
    loaded = LoadedModel(pte)
    actual = torch.cat([torch.tensor(loaded.run([x.numpy()])[0]) for x in unseen])
    cosines = F.cosine_similarity(actual.mean(dim=1), wanted.mean(dim=1))
    sqnr = 10 * torch.log10(wanted.square().sum() / (actual - wanted).square().sum())
    return f"{cosines.mean():.4f} | {cosines.min():.4f} | {sqnr:.1f} dB"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--min-sqnr", type=float, default=15, help="for mixed precision, in dB")
    names = ["int8", "auto", "mixed", "int16"]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    settings: dict[str, dict[str, Any]] = {
        "int8": {"precision": "int8"},
        "auto": {},
        "mixed": {"min_sqnr": arguments.min_sqnr},
        "int16": {"precision": "int16"},
    }

    bert = AutoModel.from_pretrained(NAME).eval()
    model, samples = Encoder(bert).eval(), embedded(bert)
    calibration, unseen = samples[:PASSAGES], samples[PASSAGES:]
    wanted = torch.cat([model(x) for x in unseen])
    exported = torch.export.export(model, (calibration[0],))

    print("| Precision | Mean cosine | Worst cosine | SQNR | Delegates | Estimated cycles | SRAM |")
    print("|---|---|---|---|---|---|---|")
    for name in arguments.only:
        result = ethosc.compile(
            exported, calibration, MAIN, *TARGETS[MAIN], require_npu=True, **settings[name]
        )
        report = result.report
        cost = f"{report.delegates} | {report.cycles:,} | {report.sram_bytes / 1024:.0f} KiB"
        print(f"| {name} | {figures(result.pte, unseen, wanted)} | {cost} |", flush=True)


if __name__ == "__main__":
    main()
