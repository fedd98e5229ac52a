"""Reading text as bytes, and holding out a part that the model cannot have seen."""

from dataclasses import dataclass

import numpy as np

BLOCK = 1024  # Text is held out in blocks of this many bytes, spread over the whole file.
MOST_BYTES = 4 * 2**20  # More than the demo gets through.
REPEAT = 48  # A match of this many bytes is a copied passage rather than a common phrase.

_FEWEST_BLOCKS = 4
_MOST_HELD_BLOCKS = 64
_FEWEST_SCORED = 100


@dataclass(frozen=True)
class Corpus:
    """A text, split in two.

    Attributes:
        name: Where it came from.
        training: The bytes to train on.
        held_out: The other bytes, as (blocks, BLOCK).
        scored: Which held-out bytes count: not those in a passage that the training text has too,
            nor the first of a block, which nothing predicts.
        truncated: Whether the file goes on beyond `MOST_BYTES`.
    """

    name: str
    training: np.ndarray
    held_out: np.ndarray
    scored: np.ndarray
    truncated: bool

    def unigram_bits_per_byte(self) -> float:
        """The held-out score of the training text's byte counts, each raised by one."""
        counts = np.bincount(self.training, minlength=256) + 1
        return float(-np.log2(counts / counts.sum())[self.held_out[self.scored]].mean())


def read_corpus(path: str | None = None) -> Corpus:
    """Read and split a file, or with None the documentation that ships with Python."""
    if path is None:
        return split("Python's documentation", _python_documentation())
    with open(path, "rb") as file:
        return split(path, file.read(MOST_BYTES + 1))


def split(name: str, text: bytes) -> Corpus:
    """Hold out about a tenth of a text."""
    if len(text) < _FEWEST_BLOCKS * BLOCK:
        size = f"has only {len(text)} bytes" if text else "is empty"
        raise ValueError(f"{name} {size}; the demo needs at least {_FEWEST_BLOCKS * BLOCK} bytes.")
    data = np.frombuffer(text[:MOST_BYTES], np.uint8)
    blocks = len(data) // BLOCK
    count = min(max(blocks // 10, 1), _MOST_HELD_BLOCKS)
    chosen = (2 * np.arange(count) + 1) * blocks // (2 * count)
    held = chosen[:, None] * BLOCK + np.arange(BLOCK)
    training, held_out = np.delete(data, held.ravel()), data[held]
    scored = ~_repeats(held_out.ravel(), training).reshape(held.shape)
    scored[:, 0] = False
    if scored.sum() < _FEWEST_SCORED:
        raise ValueError(f"{name} repeats itself so much that no part of it can be held out.")
    return Corpus(name, training, held_out, scored, len(text) > MOST_BYTES)


def _python_documentation() -> bytes:
    try:
        from pydoc_data.topics import topics
    except ImportError as error:
        raise ImportError("this Python has no pydoc_data, so give the demo a text FILE.") from error
    return "\n".join(topics.values()).encode()


def _repeats(held_out: np.ndarray, training: np.ndarray) -> np.ndarray:
    """Which held-out bytes lie in a passage of the training text, however it is wrapped there."""
    (held, places), (seen, _) = _squeeze_spaces(held_out), _squeeze_spaces(training)
    passages = [held[start : start + REPEAT] for start in range(len(held) - REPEAT + 1)]
    copied = set(passages).intersection(seen[i : i + REPEAT] for i in range(len(seen) - REPEAT + 1))
    covered = np.zeros(len(held), bool)
    for start, passage in enumerate(passages):
        if passage in copied:
            covered[start : start + REPEAT] = True
    return covered[places]


def _squeeze_spaces(data: np.ndarray) -> tuple[bytes, np.ndarray]:
    """The text with one space for each run of white space, and where each byte went."""
    is_space = np.isin(data, list(b" \t\r\n"))
    kept = ~(is_space & np.append(False, is_space[:-1]))
    return np.where(is_space, np.uint8(ord(" ")), data)[kept].tobytes(), np.cumsum(kept) - 1
