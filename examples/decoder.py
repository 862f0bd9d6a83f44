"""One step of a small decoder, with RoPE, grouped-query attention and its cache in buffers.

python examples/decoder.py

It learns a few lines by heart. The compiled step then finishes each from its first letters.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ethosc
from ethosc.runtime import LoadedModel

LINES = ["the cat sat down", "the dog ran away", "a bird flew over", "a fish swam past"]
LETTERS = sorted(set("".join(LINES)))
CONTEXT, WIDTH, HEADS, KV_HEADS, DEPTH = 16, 32, 4, 2, 8
PROMPT = 5


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(len(LETTERS), WIDTH), nn.Linear(WIDTH, len(LETTERS))
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * DEPTH)
        self.out, self.norm = nn.Linear(HEADS * DEPTH, WIDTH), nn.RMSNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.SiLU(), nn.Linear(64, WIDTH))
        angles = torch.arange(CONTEXT)[:, None] * 100 ** -torch.linspace(0, 1, DEPTH // 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())
        self.register_buffer("keys", torch.zeros(1, KV_HEADS, CONTEXT, DEPTH))
        self.register_buffer("values", torch.zeros(1, KV_HEADS, CONTEXT, DEPTH))

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = self.embed(tokens)
        heads = self.qkv(self.norm(x)).unflatten(2, (-1, DEPTH)).transpose(1, 2)
        q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], 1)
        q, k = (rotated(each, self.cos[positions], self.sin[positions]) for each in (q, k))
        if not self.training:
            k = self.keys.index_copy_(2, positions, k)
            v = self.values.index_copy_(2, positions, v)
        seen = torch.arange(CONTEXT) <= positions[:, None]
        mixed = F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return self.head(x + self.mlp(x))


def main(target: str = "ethos-u85-256") -> list[str]:
    """Returns the lines as the compiled file finishes them."""
    torch.manual_seed(0)
    model = Decoder()
    text = torch.tensor([[LETTERS.index(letter) for letter in line] for line in LINES])
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(100):
        optimizer.zero_grad()
        logits = model(text, torch.arange(CONTEXT))
        F.cross_entropy(logits[:, :-1].transpose(1, 2), text[:, 1:]).backward()
        optimizer.step()

    steps = [(line[None, at, None], torch.tensor([at])) for line in text for at in range(CONTEXT)]
    result = ethosc.compile(model.eval(), steps, target)
    print(result.report)

    loaded, finished = LoadedModel(result.pte), []
    for line in text.tolist():
        loaded.reset()
        tokens = line[:PROMPT]
        for at in range(CONTEXT - 1):
            (logits,) = loaded.run([np.array([[tokens[at]]]), np.array([at])])
            tokens += [int(logits.argmax())] * (at + 1 >= PROMPT)
        finished.append("".join(LETTERS[token] for token in tokens))
    print(*finished, sep="\n")
    return finished


if __name__ == "__main__":
    main()
