"""One step of a small language model, fed its own keys and values."""

from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from benchmarks.trained.task import Run, Sample, Task, in_float, share_equal

LAYERS, CONTEXT, MASKED = 2, 32, -1e4


class HostCache:
    """The host keeps the past. Each layer sees it with the new row last, and returns that row."""

    def __init__(self, past: tuple[Tensor, ...]) -> None:
        self.past, self.rows = iter(past), list[Tensor]()

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> list[Tensor]:
        self.rows += key, value
        return [torch.cat([next(self.past), row], 2) for row in (key, value)]


class Step(nn.Module):
    def __init__(self, layers: nn.ModuleList) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, *past: Tensor) -> Sample:
        cache = HostCache(past)
        for layer in self.layers:
            x = layer(x, attention_mask=mask, position_embeddings=(cos, sin), cache=cache)
        return x, *cache.rows


def smollm2_step(_: Path) -> Task:
    """The first layers are compiled. The embedding and the other layers run in float."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    whole = transformers.AutoModelForCausalLM.from_pretrained(name, **options).requires_grad_(False)
    tokenizer, body = transformers.AutoTokenizer.from_pretrained(name), whole.eval().model
    model = Step(body.layers[:LAYERS]).eval()
    cos, sin = body.rotary_emb(torch.zeros(1), torch.arange(CONTEXT)[None])

    def read(run: Run, topic: str) -> tuple[list[Sample], Tensor]:
        """The inputs of each step, and the token that the whole model would write after it."""
        text = " ".join(topics[topic].split()[30:100])
        embedded = body.embed_tokens(torch.tensor([tokenizer(text).input_ids[:CONTEXT]]))
        past, steps, results = torch.zeros(2 * LAYERS, 1, 3, CONTEXT - 1, 64), [], []
        for at, given in enumerate(
            zip(*(x.split(1, 1) for x in (embedded, cos, sin)), strict=True)
        ):
            mask = torch.zeros(1, 1, 1, CONTEXT)
            mask[..., at:-1] = MASKED
            steps.append(tuple(x.clone() for x in (*given, mask, *past)))
            result, *rows = run(*steps[-1])
            past[..., at : at + 1, :] = torch.stack(rows)
            results.append(result)
        x, causal = torch.cat(results, 1), torch.full((1, 1, CONTEXT, CONTEXT), MASKED).triu(1)
        for layer in body.layers[LAYERS:]:
            x = layer(x, attention_mask=causal, position_embeddings=(cos, sin))
        return steps, whole.lm_head(body.norm(x)).argmax(2)

    (calibration, _), (unseen, wanted) = (
        read(in_float(model), x) for x in ("naming", "exceptions")
    )
    return Task(
        model, calibration, unseen, lambda run: share_equal(read(run, "exceptions")[1], wanted)
    )
