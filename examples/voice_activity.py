"""Silero's voice detector in JAX: a port of a whole PyTorch model, filled by `fnrnn.load_into`.

    python examples/voice_activity.py [RECORDING.wav]

With no recording, it scores itself on the 30 s sample that pyannote.audio ships with its labels.
The weights are the Silero Team's, and both packages are under the MIT licence.
"""

import argparse
import wave
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from published import fetch

import fnrnn

RATE = 16_000  # samples a second
FRAME = 512  # samples for each decision
CONTEXT = 64  # samples from before the frame


class VoiceDetector(nnx.Module):
    """The attributes have the checkpoint's names, except that its cell becomes a layer."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.stft_conv = nnx.Conv(1, 258, 256, 128, padding="VALID", use_bias=False, rngs=rngs)
        self.conv1 = nnx.Conv(129, 128, 3, padding=1, rngs=rngs)
        self.conv2 = nnx.Conv(128, 64, 3, 2, padding=1, rngs=rngs)
        self.conv3 = nnx.Conv(64, 64, 3, 2, padding=1, rngs=rngs)
        self.conv4 = nnx.Conv(64, 128, 3, padding=1, rngs=rngs)
        self.lstm = fnrnn.LSTM(128, 128, rngs=rngs)
        self.final_conv = nnx.Conv(128, 1, 1, rngs=rngs)

    def __call__(self, audio: jax.Array) -> jax.Array:
        """The probability of speech in each whole frame of `audio`."""
        starts = FRAME * jnp.arange(len(audio) // FRAME)
        frames = jnp.pad(audio, (CONTEXT, 0))[starts[:, None] + jnp.arange(CONTEXT + FRAME)[None]]
        frames = jnp.pad(frames, ((0, 0), (0, CONTEXT)), mode="reflect")
        x = jnp.hypot(*jnp.split(self.stft_conv(frames[..., None]), 2, axis=-1))
        for conv in (self.conv1, self.conv2, self.conv3, self.conv4):
            x = nnx.relu(conv(x))
        # Only the LSTM links the frames, so one call of it replaces the original's loop.
        x, _ = self.lstm(x)
        return nnx.sigmoid(self.final_conv(nnx.relu(x)))[:, 0, 0]


def load_detector() -> VoiceDetector:
    def rename(key: str) -> str:
        return key.replace("lstm_cell", "lstm") + "_l0" if key.startswith("lstm_cell") else key

    model = nnx.eval_shape(lambda: VoiceDetector(nnx.Rngs(0)))
    fnrnn.load_into(model, fetch("silero-vad==6.3", "silero_vad_16k.safetensors"), rename)
    return model


def read_audio(path: Path) -> np.ndarray:
    with wave.open(str(path)) as file:
        found = file.getframerate(), file.getnchannels(), 8 * file.getsampwidth()
        if found != (RATE, 1, 16):
            raise ValueError(f"expected (rate, channels, bits) = {(RATE, 1, 16)}, got {found}")
        if file.getnframes() < FRAME:
            raise ValueError(f"expected at least {FRAME} samples, got {file.getnframes()}")
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(2**15)


def read_labels(path: Path, frames: int) -> np.ndarray:
    """Whether anyone speaks at the middle of each frame, from an RTTM file of turns."""
    start, duration = np.loadtxt(path, usecols=(3, 4), unpack=True)
    middle = (np.arange(frames)[:, None] + 0.5) * FRAME / RATE
    return ((start <= middle) & (middle < start + duration)).any(axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description="Find the speech in a recording.")
    parser.add_argument("recording", nargs="?", type=Path, help="a 16 kHz, 16-bit mono WAV file")
    recording = parser.parse_args().recording
    try:
        audio = read_audio(recording or fetch("pyannote.audio==4.2.0", "sample.wav"))
    except (OSError, ValueError, EOFError, wave.Error) as error:
        parser.error(f"cannot read {recording or 'the sample'}: {str(error) or 'it is truncated'}")

    speech = np.asarray(nnx.jit(VoiceDetector.__call__)(load_detector(), audio)) > 0.5
    edges = np.flatnonzero(np.diff(speech, prepend=False, append=False)) * FRAME / RATE
    for start, end in edges.reshape(-1, 2):
        print(f"speech from {start:5.2f} s to {end:5.2f} s")
    if not speech.any():
        print("no speech")
    if recording is None:
        labels = read_labels(fetch("pyannote.audio==4.2.0", "sample.rttm"), len(speech))
        print(f"agrees with the labels on {np.mean(speech == labels):.2%} of {len(speech)} frames")


if __name__ == "__main__":
    main()
