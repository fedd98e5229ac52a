"""A byte-level language model, small enough to train on a CPU while one watches."""

from fnrnn._demo.corpus import Corpus, read_corpus
from fnrnn._demo.model import SIZES, LanguageModel, Sizes, bits_per_byte, sample
from fnrnn._demo.training import default_steps, make_optimizer, train, train_step

__all__ = [
    "SIZES",
    "Corpus",
    "LanguageModel",
    "Sizes",
    "bits_per_byte",
    "default_steps",
    "make_optimizer",
    "read_corpus",
    "sample",
    "train",
    "train_step",
]
