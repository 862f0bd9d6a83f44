"""Fourier transforms, complex tensors as pairs, and audio front ends."""

import pytest
import torch
import torch.nn.functional as F
from witness import U55, U85, Fn, built, check, outputs_of, samples_for

import ethosc

fft, pairs = torch.fft, torch.view_as_real
WINDOW = torch.hann_window(32)
TURNS = torch.polar(torch.ones(17), torch.arange(17.0))


def stft(x, **options):
    return torch.stft(x, 32, 8, window=WINDOW, return_complex=True, **options)


def denoised(x):
    z = stft(x)
    return torch.istft(z * z.abs().tanh(), 32, 8, window=WINDOW, length=x.shape[-1] - 3)


def scaled_in_place(x):
    z = stft(x).reshape(2, 17, -1)
    z /= WINDOW.pow(2.0).sum().sqrt()
    return z.abs().pow(2.0)


FUNCTIONS = {
    "stft": lambda x: pairs(stft(x)),
    "short window": lambda x: torch.stft(
        x[0], 32, 10, 20, WINDOW[6:26], False, "", True, False, True
    ).abs(),
    "scaled in place": scaled_in_place,
    "frames": lambda x: fft.rfft(x.unfold(1, 32, 16) * WINDOW).abs(),
    "padded rfft": lambda x: (z := fft.rfft(x, 100, norm="ortho")).real - z.imag,
    "first axis": lambda x: fft.rfft(x.reshape(12, 16), dim=0).imag,
    "filter": lambda x: fft.irfft(fft.rfft(x[:, :32]) * TURNS),
    "odd irfft": lambda x: fft.irfft(torch.complex(x[:, :9], x[:, 9:18]), 17),
    "two axes": lambda x: fft.fft2(x.reshape(2, 8, 12)).real,
    "ifft": lambda x: pairs(fft.ifft(torch.view_as_complex(x.reshape(2, 48, 2))).conj()[:, 1:] * 2),
    "correlation": lambda x: fft.irfft(fft.rfft(x[0]) * fft.rfft(x[1]).conj()),
    "power by the conjugate": lambda x: ((z := stft(x)) * z.conj()).real.mean(-1).sqrt(),
    "quotient": lambda x: pairs((z := fft.rfft(x)) / (z.abs() + 1) + 1j),
    "polar": lambda x: fft.irfft(torch.polar(x[0].abs(), x[1]) + (x[0] * 1j).exp()),
    "overlap and add": denoised,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_transforms_and_complex_arithmetic(name):
    target = (U55, U85)[len(name) % 2]
    check(FUNCTIONS[name], (2, 96), target=target, db=26)


def test_a_phase_is_right_away_from_the_cut():
    check(lambda x: torch.complex(x[0].abs() - 0.2, x[1] + 6).angle(), (2, 200), db=35)


@pytest.mark.parametrize("exponent", [1, 2])
def test_log_mel_holds_over_80_db(exponent):
    bank = F.avg_pool1d(torch.eye(129), 16, 8)

    def log_mel(x):
        z = torch.stft(x, 256, 256, None, torch.hann_window(256), False, return_complex=True)
        return (
            20 / exponent * (z.abs().pow(exponent).transpose(1, 2) @ bank).clamp(min=1e-12).log10()
        )

    def fading(count, seed):
        gains = torch.logspace(0, -4, 5).repeat_interleave(256)
        return [(x.sign() * gains,) for (x,) in samples_for((1, 1280), count=count, seed=seed)]

    result, (unseen,) = built(log_mel, fading(4, 0), wide=True), fading(1, 1)
    assert result.report.fully_delegated, result.report.fallbacks
    ((actual,),) = outputs_of(result, U55, [unseen])
    errors = (actual - log_mel(*unseen)).abs().mean(-1)[0]
    assert errors[:4].max() < 0.3
    assert errors[4] < 3


def test_a_complex_output_is_left_to_the_cpu_with_the_reason():
    with pytest.warns(UserWarning, match="view_as_real"):
        result = ethosc.compile(Fn(lambda x: fft.rfft(x.tanh())), samples_for((2, 16), count=8))
    assert [x.place.op for x in result.report.fallbacks] == ["fft_rfft"]
