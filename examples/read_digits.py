"""Read strings of handwritten digits with `nnx.Conv`, a bidirectional LSTM and `optax.ctc_loss`.

    python examples/read_digits.py

Each image is 2 to 6 digits with random gaps, and is read column by column. Nothing tells the model
where a digit begins. The digits are scikit-learn's copy of "Optical Recognition of Handwritten
Digits" (Alpaydin and Kaynak, 1998; UCI Machine Learning Repository).
"""

import argparse
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from rich.console import Console
from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import fnrnn

SIDE = 8  # A digit is SIDE × SIDE pixels.
MAX_DIGITS, MAX_GAP = 6, 2
MAX_WIDTH = MAX_DIGITS * (SIDE + MAX_GAP)
STRIDE = 2  # Columns for each step of the LSTM.
BLANK = 10  # CTC's "no digit here".


class Batch(NamedTuple):
    images: np.ndarray  # (B, MAX_WIDTH, SIDE): columns from left to right, then zeros.
    widths: np.ndarray  # (B,)
    labels: np.ndarray  # (B, MAX_DIGITS), padded with BLANK.


class Reader(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(SIDE, 64, kernel_size=5, strides=STRIDE, padding=2, rngs=rngs)
        self.lstm = fnrnn.LSTM(64, 48, batch_first=True, bidirectional=True, rngs=rngs)
        self.head = nnx.Linear(2 * 48, BLANK + 1, rngs=rngs)

    def __call__(self, images: jax.Array, widths: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The logits of each step, and where the steps are padding."""
        lengths = -(-widths // STRIDE)
        features, _ = self.lstm(fnrnn.gelu(self.conv(images)), lengths=lengths)
        return self.head(features), jnp.arange(features.shape[1])[None] >= lengths[:, None]


def make_batch(rng: np.random.Generator, digits: np.ndarray, names: np.ndarray, size: int) -> Batch:
    """Random strings of the given digits."""
    images = np.zeros((size, MAX_WIDTH, SIDE), np.float32)
    widths, labels = np.zeros(size, np.int32), np.full((size, MAX_DIGITS), BLANK, np.int32)
    for row in range(size):
        chosen = rng.integers(len(digits), size=rng.integers(2, MAX_DIGITS + 1))
        ends = np.cumsum(SIDE + rng.integers(MAX_GAP + 1, size=len(chosen)))
        for digit, end in zip(digits[chosen], ends, strict=True):
            images[row, end - SIDE : end] = digit.T
        widths[row], labels[row, : len(chosen)] = ends[-1], names[chosen]
    return Batch(images, widths, labels)


@nnx.jit
def train_step(model: Reader, optimizer: nnx.Optimizer, batch: Batch) -> jax.Array:
    def loss(model: Reader) -> jax.Array:
        logits, padding = model(batch.images, batch.widths)
        no_label = batch.labels == BLANK
        return optax.ctc_loss(logits, padding, batch.labels, no_label, blank_id=BLANK).mean()

    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


def decode(symbols: np.ndarray) -> str:
    """CTC's rule: merge runs of one symbol, then drop the blanks."""
    starts = np.diff(symbols, prepend=BLANK) != 0
    return "".join(str(symbol) for symbol in symbols[starts] if symbol != BLANK)


def read(model: Reader, batch: Batch) -> list[str]:
    logits, padding = nnx.jit(Reader.__call__)(model, batch.images, batch.widths)
    return [decode(symbols) for symbols in np.where(padding, BLANK, logits.argmax(axis=-1))]


def draw(image: np.ndarray) -> str:
    shades = np.array(list(" .:*#"))[np.rint(4 * image.T).astype(int)]
    return "\n".join("".join(line).rstrip() for line in shades)


def main() -> None:
    parser = argparse.ArgumentParser(description="Learn to read strings of handwritten digits.")
    parser.add_argument("--steps", type=int, default=600, help="training steps (default: 600)")
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error(f"--steps must be at least 1, but got {steps}")

    data = load_digits()
    # The digits are split first, so the test strings hold no digit that training has seen.
    train_digits, test_digits, train_names, test_names = train_test_split(
        data.images / data.images.max(), data.target, test_size=0.2, random_state=0
    )
    rng, model = np.random.default_rng(0), Reader(nnx.Rngs(0))
    adam = optax.adamw(optax.cosine_decay_schedule(2e-2, steps), weight_decay=0.05)
    optimizer = nnx.Optimizer(model, optax.chain(optax.clip_by_global_norm(1), adam), wrt=nnx.Param)
    for _ in track(range(steps), "training", console=Console(stderr=True), transient=True):
        batch = make_batch(rng, train_digits, train_names, 32)
        loss = float(train_step(model, optimizer, batch))

    test = make_batch(rng, test_digits, test_names, 1000)
    guesses = read(model, test)
    truths = ["".join(str(label) for label in row if label != BLANK) for row in test.labels]
    for row in range(2):
        print(f"{draw(test.images[row])}\nread {guesses[row]!r}, truly {truths[row]!r}\n")
    right = np.mean([guess == truth for guess, truth in zip(guesses, truths, strict=True)])
    print(f"last training loss {loss:.3f}")
    print(f"{right:.1%} of {len(truths):,} test strings are read without a mistake")


if __name__ == "__main__":
    main()
