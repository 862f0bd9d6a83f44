"""Voice activity, keywords, speaker embeddings and Whisper's encoder."""

import re
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from scipy.io import wavfile
from scipy.signal import resample_poly
from torch import Tensor, nn
from transformers.audio_utils import mel_filter_bank

from benchmarks.trained.task import (
    Run,
    Sample,
    Task,
    first_outputs,
    in_float,
    share_equal,
    share_right,
)

RATE = 16_000
PROMPTS = "speech/usr/share/asterisk/sounds/en_US_f_Allison"
SPHINX = "speech/usr/share/pocketsphinx/test/data"


def sound(file: Path) -> Tensor:
    rate, levels = wavfile.read(file)
    return torch.tensor(resample_poly(levels / 2**15, RATE, rate), dtype=torch.float32)


def splits(folder: Path) -> tuple[list[Tensor], list[Tensor]]:
    """Recordings of three speakers: every other one for calibration, and the rest to judge by."""
    patterns = f"{SPHINX}/librivox/*.wav", f"{SPHINX}/cards/*.wav", f"{PROMPTS}/agent-*.wav"
    sounds = [sound(file) for pattern in patterns for file in sorted(folder.glob(pattern))[:6]]
    return sounds[::2], sounds[1::2]


def mel_matrix(size: int) -> Tensor:
    bank = mel_filter_bank(size // 2 + 1, 40, 0, RATE / 2, RATE, "slaney", "slaney")
    return torch.tensor(bank.T, dtype=torch.float32).contiguous()


class Silero(nn.Module):
    """32 ms a call. It keeps the end of the last frame and the LSTM's state in buffers."""

    def __init__(self) -> None:
        super().__init__()
        self.stft_conv = nn.Conv1d(1, 258, 256, stride=128, bias=False)
        widths = 129, 128, 64, 64, 128
        for i, stride in enumerate((1, 2, 2, 1)):
            setattr(self, f"conv{i + 1}", nn.Conv1d(widths[i], widths[i + 1], 3, stride, 1))
        self.lstm_cell, self.final_conv = nn.LSTMCell(128, 128), nn.Conv1d(128, 1, 1)
        for name, size in {"context": 64, "hidden": 128, "cell": 128}.items():
            self.register_buffer(name, torch.zeros(1, size), persistent=False)

    def forward(self, frame: Tensor) -> Tensor:
        audio = F.pad(torch.cat([self.context, frame], 1), (0, 64), "reflect")
        real, imaginary = self.stft_conv(audio[:, None]).chunk(2, 1)
        x = torch.sqrt(real**2 + imaginary**2)
        for i in range(1, 5):
            x = F.relu(getattr(self, f"conv{i}")(x))
        hidden, cell = self.lstm_cell(x.squeeze(2), (self.hidden, self.cell))
        self.context.copy_(frame[:, -64:])
        self.hidden.copy_(hidden)
        self.cell.copy_(cell)
        return self.final_conv(F.relu(hidden).unsqueeze(2)).sigmoid().squeeze(2)


def silero_vad(folder: Path) -> Task:
    def fresh() -> Silero:
        model = Silero().eval()
        model.load_state_dict(load_file(folder / "site/silero_vad/data/silero_vad_16k.safetensors"))
        return model.requires_grad_(False)

    def frames(sounds: list[Tensor]) -> list[Sample]:
        """At three levels, with pauses, over two levels of noise."""
        parts = [F.pad(x * 10 ** -(i % 3 / 2), (RATE, RATE // 2)) for i, x in enumerate(sounds)]
        noisy = [x + 3e-4 * 10 ** (i % 2) * torch.randn(len(x)) for i, x in enumerate(parts)]
        return [(x[None].clone(),) for x in torch.cat(noisy).unfold(0, 512, 512)[:1000]]

    calibration, unseen = map(frames, splits(folder))
    wanted = first_outputs(in_float(fresh()), unseen) > 0.5

    def score(run: Run) -> float:
        return share_equal(first_outputs(run, unseen) > 0.5, wanted)

    return Task(fresh(), calibration, unseen, score)


class LogMel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.window, self.bands = torch.hann_window(512), mel_matrix(512)

    def forward(self, audio: Tensor) -> Tensor:
        bins = torch.stft(audio, 512, 320, window=self.window, center=False, return_complex=True)
        return torch.log(self.bands @ bins.abs().square() + 1e-6)


def keywords(folder: Path) -> Task:
    """Trained here on one speaker's ten digits, stretched, shifted, scaled and put in noise."""
    digits = [sound(folder / PROMPTS / f"digits/{digit}.wav") for digit in range(10)]
    labels, clips = torch.arange(900) % 10, torch.zeros(900, RATE)
    for clip, label, (stretch, shift, level, noise) in zip(
        clips, labels, torch.rand(900, 4).tolist(), strict=True
    ):
        word = digits[label][None, None]
        word = F.interpolate(word, scale_factor=0.85 + 0.3 * stretch, mode="linear")[0, 0, :RATE]
        start = int(shift * (RATE - len(word)))
        clip[start : start + len(word)] = word * 10 ** (-1.5 * level)
        clip += 10 ** (1.2 * noise - 3.7) * torch.randn(RATE)

    network = nn.Sequential(nn.BatchNorm1d(40))
    for inputs, stride in (40, 2), (32, 2), (32, 1):
        network.extend([nn.Conv1d(inputs, 32, 5, stride, 2), nn.BatchNorm1d(32), nn.ReLU()])
    network.extend([nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(32, 10)])
    features, adam = LogMel()(clips), torch.optim.Adam(network.parameters(), 3e-3)
    for batch in torch.randint(800, (200, 32)):
        F.cross_entropy(network(features[batch]), labels[batch]).backward()
        adam.step()
        adam.zero_grad()
    samples = [(clip[None],) for clip in clips]

    def score(run: Run) -> float:
        return share_equal(first_outputs(run, samples[800:]).argmax(1), labels[800:])

    return Task(nn.Sequential(LogMel(), network).eval(), samples[:32], samples[800:], score)


class Resemblyzer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(40, 256, num_layers=3, batch_first=True)
        self.linear = nn.Linear(256, 256)

    def forward(self, mels: Tensor) -> Tensor:
        _, (hidden, _) = self.lstm(mels)
        voice = F.relu(self.linear(hidden[-1]))
        return voice / torch.linalg.vector_norm(voice, dim=1, keepdim=True)


def voice_encoder(folder: Path) -> Task:
    """On 16 frames, where the model is usually given 160."""
    model, file = Resemblyzer().eval(), folder / "site/resemblyzer/pretrained.pt"
    model.load_state_dict(torch.load(file, "cpu")["model_state"], strict=False)

    def windows(sounds: list[Tensor]) -> list[Sample]:
        audio = torch.cat([x / x.square().mean().sqrt() for x in sounds]) * 10 ** (-30 / 20)
        bins = torch.stft(audio, 400, 160, window=torch.hann_window(400), return_complex=True)
        every = (mel_matrix(400) @ bins.abs().square()).unfold(1, 16, 1).permute(1, 2, 0)
        return [(every[i][None].clone(),) for i in torch.linspace(0, len(every) - 1, 32).long()]

    calibration, unseen = map(windows, splits(folder))
    wanted = first_outputs(in_float(model), unseen)

    def score(run: Run) -> float:
        return float(F.cosine_similarity(first_outputs(run, unseen), wanted).mean())

    return Task(model, calibration, unseen, score)


class WhisperEncoder(nn.Module):
    """Cut from 30 seconds to 4, which is 200 positions."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder, positions = encoder, encoder.embed_positions.weight[:200]
        encoder.embed_positions = nn.Embedding.from_pretrained(positions)
        encoder.config.max_source_positions = len(positions)

    def forward(self, mels: Tensor) -> Tensor:
        return self.encoder(mels)[0]


def whisper_encoder(folder: Path) -> Task:
    """The float decoder makes the words. It soon repeats itself, so only seven count."""
    name = "openai/whisper-tiny"
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(name).eval()
    features = transformers.WhisperFeatureExtractor.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = WhisperEncoder(whisper.model.encoder).eval()
    options = {"sampling_rate": RATE, "max_length": 4 * RATE, "return_tensors": "pt"}
    calibration, unseen = (
        [(features(x.numpy(), **options)["input_features"],) for x in sounds]
        for sounds in splits(folder)
    )
    prompt = [f"<|{x}|>" for x in ("startoftranscript", "en", "transcribe", "notimestamps")]

    @torch.no_grad()
    def words(run: Run) -> list[list[str]]:
        encoded = first_outputs(run, unseen)
        tokens = torch.tensor(tokenizer.convert_tokens_to_ids(prompt)).repeat(len(unseen), 1)
        for _ in range(12):
            logits = whisper(encoder_outputs=(encoded,), decoder_input_ids=tokens).logits
            tokens = torch.cat([tokens, logits[:, -1:].argmax(2)], 1)
        texts = tokenizer.batch_decode(tokens[:, len(prompt) :])
        return [re.findall(r"[\w']+", x.partition("<|endoftext|>")[0].lower())[:7] for x in texts]

    wanted = words(in_float(model))
    return Task(model, calibration, unseen, lambda run: share_right(words(run), wanted))
