"""Volume normalisation and the mel spectrogram of a recording, on the host, since not every card has an FFT."""

import math

import numpy as np
import torch
from torch import Tensor

from polystage.models.codec import Samples
from polystage.models.families.spark.codec_config import MelSpec

# Slaney's scale is linear up to a knee and logarithmic beyond.
_KNEE_HERTZ, _KNEE_MELS, _LOG_STEP = 1000, 15, math.log(6.4) / 27


def level(samples: Samples) -> Samples:
    """Bring the loud parts to about a fifth of full scale."""
    magnitudes = np.sort(np.abs(samples))
    peak, heard = float(magnitudes[-1]), magnitudes[magnitudes > 0.01]
    gain = 0.1 / max(peak, 0.001) if peak < 0.1 else 1.0
    if len(heard) > 10:
        loud = float(heard[int(0.9 * len(heard)) : int(0.99 * len(heard))].mean())
        gain = min(gain * min(max(0.2 / loud, 0.1), 10), 1 / peak)
    return samples * np.float32(gain)


def mel_filters(spec: MelSpec) -> Tensor:
    """Triangles of equal area, [frequencies, bands]."""
    lowest, highest = (
        hertz * _KNEE_MELS / _KNEE_HERTZ
        if hertz < _KNEE_HERTZ
        else _KNEE_MELS + math.log(hertz / _KNEE_HERTZ) / _LOG_STEP
        for hertz in (spec.lowest, spec.highest)
    )
    mels = np.linspace(lowest, highest, spec.bands + 2)
    corners = _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) * _LOG_STEP))
    frequencies = np.linspace(0, spec.sample_rate // 2, spec.fft // 2 + 1)
    triangles = np.lib.stride_tricks.sliding_window_view(corners, 3)
    filters = [np.interp(frequencies, each, [0, 2 / (each[2] - each[0]), 0]) for each in triangles]
    return torch.from_numpy(np.stack(filters, 1)).float()


def mel_spectrogram(samples: Tensor, spec: MelSpec) -> Tensor:
    """Magnitudes, not their logarithms, as [frames, bands]."""
    spectrum = torch.stft(samples, spec.fft, spec.hop, spec.window, torch.hann_window(spec.window), return_complex=True)
    return spectrum.abs().T @ mel_filters(spec)
