"""Shows the library's warnings the way a command should."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def warnings_as_notices(command: str) -> Iterator[None]:
    """Print each warning as one line on standard error, without a source location."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = lambda message, *_: print(
            f"fnrnn {command}: {printable(str(message))}", file=sys.stderr
        )
        yield


def printable(text: str) -> str:
    """Text from a file, with control characters spelled out so that a terminal ignores them."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
