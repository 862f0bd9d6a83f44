"""An always-on spotter that takes 20 ms of raw audio a call, and keeps its own state.

python examples/keyword_spotter.py build

Its three "words" are synthetic whistles in noise, so that it trains in seconds with no download.
"""

import argparse
from pathlib import Path

import soundfile
import torch
from torch import Tensor, nn

import ethosc
from ethosc.runtime import LoadedModel

RATE, HOP, WINDOW, BANDS, UNITS = 8000, 160, 256, 20, 24
FRAMES = 30
# Each word glides between two pitches, in Hz. Class 0 is no word.
WORDS = [(600, 1800), (1800, 600), (1200, 1200)]


def mel_filters() -> Tensor:
    top = torch.tensor(1 + RATE / 2 / 700).log()
    edges = 700 * (torch.linspace(0, top, BANDS + 2).exp() - 1)[:, None]
    hertz = torch.fft.rfftfreq(WINDOW, 1 / RATE)
    rising, falling = hertz - edges[:-2], edges[2:] - hertz
    return torch.minimum(rising / edges[:-1].diff(dim=0), falling / edges[1:].diff(dim=0)).relu()


class Spotter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(BANDS, UNITS, batch_first=True), nn.Linear(UNITS, 4)
        self.register_buffer("window", torch.hann_window(WINDOW))
        self.register_buffer("filters", mel_filters())
        # These two are written in forward, which makes them state.
        self.register_buffer("past", torch.zeros(1, WINDOW - HOP))
        self.register_buffer("hidden", torch.zeros(1, 1, UNITS))

    def features(self, audio: Tensor) -> Tensor:
        spectrum = torch.stft(
            audio, WINDOW, HOP, window=self.window, center=False, return_complex=True
        )
        return (self.filters @ spectrum.abs() ** 2 + 1e-4).log().transpose(1, 2) / 4

    def forward(self, chunk: Tensor) -> Tensor:
        audio = torch.cat([self.past, chunk], 1)
        self.past.copy_(audio[:, HOP:])
        steps, hidden = self.gru(self.features(audio), self.hidden)
        self.hidden.copy_(hidden)
        return self.head(steps[:, 0])


def recording(words: Tensor) -> Tensor:
    """A clip for each word, end to end. The word fills the last two thirds of its clip."""
    clips = 0.003 * torch.randn(len(words), FRAMES * HOP)
    for clip, word in zip(clips, words.tolist(), strict=True):
        if word:
            pitch = torch.linspace(*WORDS[word - 1], 20 * HOP) * (0.9 + 0.2 * torch.rand(()))
            loudness = 0.5 * 10 ** -torch.rand(())
            clip[10 * HOP :] += loudness * (2 * torch.pi * pitch.cumsum(0) / RATE).sin()
    return clips.flatten()


def trained() -> Spotter:
    model, words = Spotter(), torch.randint(4, (96, 2))
    audio = torch.stack([recording(pair) for pair in words])
    features = model.features(nn.functional.pad(audio, (WINDOW - HOP, 0)))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(80):
        scores = model.head(model.gru(features)[0][:, FRAMES - 1 :: FRAMES])
        optimizer.zero_grad()
        nn.functional.cross_entropy(scores.transpose(1, 2), words).backward()
        optimizer.step()
    return model.eval()


def main(folder: Path) -> float:
    """Returns the share of unseen words that the compiled file gets right."""
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    soundfile.write(folder / "calibration.wav", recording(torch.arange(12) % 4).numpy(), RATE)
    result = ethosc.compile(
        trained(), folder / "calibration.wav", example_inputs=torch.zeros(1, HOP), io="int16",
        require_npu=True,
    )  # fmt: skip
    print(result.report)
    result.save(folder / "spotter.pte")
    result.save(folder / "spotter.h", wrap="driver", test_vector=True)

    loaded, words = LoadedModel(result.tflite), torch.randint(4, (20,))
    scores = [loaded.run([chunk[None].numpy()])[0] for chunk in recording(words).split(HOP)]
    heard = torch.tensor([each.argmax() for each in scores[FRAMES - 1 :: FRAMES]])
    print(f"{int((heard == words).sum())} of {len(words)} unseen words are right.")
    return float((heard == words).float().mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train and compile a streaming keyword spotter.")
    parser.add_argument("folder", type=Path)
    main(parser.parse_args().folder)
