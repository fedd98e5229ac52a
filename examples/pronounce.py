"""g2p_en's spelling-to-sound model in JAX: two GRU cells taken from a file by `fnrnn.load`.

    python examples/pronounce.py activationist

The weights are those of g2p_en by Kyubyong Park and Jongseok Kim, under the Apache 2.0 licence.
"""

import argparse
import string

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from published import fetch

import fnrnn

LETTERS = ["<pad>", "<unk>", "</s>", *string.ascii_lowercase]
# ARPAbet in alphabetical order, each vowel with three levels of stress. The model also has "UW".
_VOWELS = "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW"
_OTHERS = "B CH D DH F G HH JH K L M N NG P R S SH T TH UW V W Y Z ZH"
_STRESSED = [vowel + stress for vowel in _VOWELS.split() for stress in "012"]
PHONEMES = ["<pad>", "<unk>", "<s>", "</s>", *sorted(_STRESSED + _OTHERS.split())]
MAX_PHONEMES = 20


class Pronouncer(nnx.Module):
    def __init__(self) -> None:
        path = fetch("g2p_en==2.1.0", "checkpoint20.npz")
        self.encoder = fnrnn.load(path, "enc")
        self.decoder = fnrnn.load(path, "dec")
        tensors = fnrnn.read_tensors(path)
        self.letter_vectors = nnx.Param(jnp.asarray(tensors["enc_emb"]))
        self.phoneme_vectors = nnx.Param(jnp.asarray(tensors["dec_emb"]))
        self.head_weight = nnx.Param(jnp.asarray(tensors["fc_w"]))
        self.head_bias = nnx.Param(jnp.asarray(tensors["fc_b"]))

    @nnx.jit
    def __call__(self, letters: jax.Array) -> jax.Array:
        """Read the letters' indices, then emit the likeliest phoneme at each step."""

        def read(h: jax.Array, x: jax.Array) -> tuple[jax.Array, None]:
            return self.encoder(x, h), None

        def speak(carry: tuple[jax.Array, jax.Array], _: None) -> tuple[tuple, jax.Array]:
            h, previous = carry
            h = self.decoder(self.phoneme_vectors[previous], h)
            phoneme = jnp.argmax(self.head_weight[...] @ h + self.head_bias[...])
            return (h, phoneme), phoneme

        h, _ = jax.lax.scan(read, self.encoder.initial_state(), self.letter_vectors[letters])
        return jax.lax.scan(speak, (h, PHONEMES.index("<s>")), length=MAX_PHONEMES)[1]


def pronounce(model: Pronouncer, word: str) -> str:
    letters = [letter if letter in LETTERS else "<unk>" for letter in word.lower()] + ["</s>"]
    indices = model(np.array([LETTERS.index(letter) for letter in letters]))
    phonemes = [PHONEMES[index] for index in indices.tolist()] + ["</s>"]
    return " ".join(phonemes[: phonemes.index("</s>")])


def main() -> None:
    parser = argparse.ArgumentParser(description="Guess how English words sound, in ARPAbet.")
    parser.add_argument("words", nargs="*", default=["activationist"], metavar="WORD")
    words = parser.parse_args().words
    model = Pronouncer()
    for word in words:
        print(f"{word}: {pronounce(model, word)}")


if __name__ == "__main__":
    main()
