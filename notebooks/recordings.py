"""The real data that the notebooks use. It is fetched on first use, and cached."""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

from published import fetch
from voice_activity import RATE, read_audio

WINDOW, HOP, BANDS = 400, 160, 40  # 25 ms windows every 10 ms, as Resemblyzer was trained on.


def japanese_vowels(split: str) -> tuple[list[np.ndarray], np.ndarray]:
    """The utterances of "TRAIN" or "TEST", each (steps, 12), and their speakers, from 0 to 8.

    The data is from Kudo, Toyama and Shimbo (1999), by way of the UCI archive and aeon.
    """
    text = fetch("aeon==1.6.0", f"JapaneseVowels_{split}.ts").read_text()
    rows = [line.split(":") for line in text.partition("@data")[2].split()]
    utterances = [np.array([c.split(",") for c in row[:-1]], np.float32).T for row in rows]
    return utterances, np.array([int(row[-1]) - 1 for row in rows])


def speaker_encoder_path() -> Path:
    """Resemblyzer's voice encoder (Resemble AI, Apache 2.0 licence)."""
    return fetch("Resemblyzer==0.1.4", "resemblyzer/pretrained.pt")


def conversation() -> list[tuple[str, np.ndarray]]:
    """Each stretch of a second or more in which one person speaks alone: who, and the samples.

    Each is brought to −30 dBFS, as Resemblyzer expects. The recording and its labels are the sample
    in pyannote.audio (MIT licence).
    """
    audio = read_audio(fetch("pyannote.audio==4.2.0", "sample.wav"))
    turns = np.loadtxt(fetch("pyannote.audio==4.2.0", "sample.rttm"), str, usecols=(3, 4, 7))
    speaking = {name: np.zeros(len(audio), bool) for name in sorted(set(turns[:, 2]))}
    for start, duration, name in turns:
        speaking[name][int(float(start) * RATE) :][: int(float(duration) * RATE)] = True
    alone = sum(speaking.values()) == 1
    return [
        (str(name), audio[start:stop] * 10 ** (-30 / 20) / audio[start:stop].std())
        for name, active in speaking.items()
        for start, stop in _runs(active & alone)
        if stop - start >= RATE
    ]


def mel_spectrogram(audio: np.ndarray) -> np.ndarray:
    """(frames, 40): the power in triangular bands of equal area on Slaney's mel scale."""
    frames = np.lib.stride_tricks.sliding_window_view(audio, WINDOW)[::HOP]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    # The scale is linear up to 15 mel, which is 1 kHz, and then takes 27 mel to a factor of 6.4.
    mels = np.linspace(0, 15 + 27 * np.log(RATE / 2000) / np.log(6.4), BANDS + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    bands = [np.interp(hertz, c, [0, 2 / (c[2] - c[0]), 0]) for c in corners]
    return (power @ np.transpose(bands)).astype(np.float32)


def _runs(mask: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
