"""Shows the library's warnings the way a command should."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from fnrnn._base.tables import printable


@contextmanager
def warnings_as_notices(command: str) -> Iterator[None]:
    """Print each warning as one line on standard error, without a source location."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = lambda message, *_: print(
            f"fnrnn {command}: {printable(str(message))}", file=sys.stderr
        )
        yield
