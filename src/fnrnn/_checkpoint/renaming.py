"""`rename`: from a checkpoint's names to a model's, and back."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping

from fnrnn._checkpoint import wrappers
from fnrnn._models.paths import joined

Rename = Mapping[str, str | None] | Callable[[str], str | None] | None


def renamer(rename: Rename) -> Callable[[str], str | None]:
    """`rename` as a function whose results are checked."""
    if not callable(rename):
        targets = _prefixes(rename)
        return lambda name: _replace_prefix(name, targets)

    def checked(name: str) -> str | None:
        result = rename(name)
        if result is None or isinstance(result, str):
            return result
        raise TypeError(f"rename must return a string or None, but gave {result!r} for {name!r}.")

    return checked


class Inverse:
    """Takes a model's names back to the checkpoint's."""

    def __init__(self, rename: Rename) -> None:
        if callable(rename):
            raise TypeError(
                "rename must be a mapping here, since a function cannot be inverted, "
                f"but got {rename!r}."
            )
        self._targets = {old: new for old, new in _prefixes(rename).items() if new is not None}
        self._sources: dict[str, str] = {}
        for old, new in self._targets.items():
            if (first := self._sources.setdefault(new, old)) != old:
                raise ValueError(
                    f"rename cannot be inverted: it takes both {first!r} and {old!r} to {new!r}. "
                    "For tied weights, let the model hold the one module or variable under both "
                    "of PyTorch's names."
                )

    def reach(self, name: str) -> int:
        """The length of the longest start of `name` that the mapping gives."""
        return next((len(start) for start, _ in _splits(name) if start in self._sources), 0)

    def __call__(self, name: str) -> str:
        sources = ((self._sources.get(start), rest) for start, rest in _splits(name))
        key = next((joined(old, rest) for old, rest in sources if old is not None), name)
        if (again := _replace_prefix(key, self._targets)) != name:
            raise ValueError(
                f"rename cannot be inverted: the model's {name!r} would be {key!r}, "
                f"which rename takes to {again!r}."
            )
        return key


def suggestion(unused: Collection[str], missing: Collection[str]) -> dict[str, str | None]:
    """A mapping that finds missing names under a prefix, and drops what lies outside it."""
    wanted = set(map(wrappers.plain_name, missing))
    splits = (split for key in unused for split in _splits(wrappers.plain_name(key)))
    prefixes = Counter(start for start, rest in splits if start and rest in wanted)
    if not prefixes:
        return {}
    ((best, _),) = prefixes.most_common(1)
    others = (key for key in map(wrappers.plain_name, unused) if not key.startswith(f"{best}."))
    return {best: "", **dict.fromkeys(key.partition(".")[0] for key in others)}


def _prefixes(rename: Mapping[str, str | None] | None) -> dict[str, str | None]:
    is_mapping = isinstance(rename, Mapping) and all(
        isinstance(old, str) and isinstance(new, str | None) for old, new in rename.items()
    )
    if not (rename is None or is_mapping):
        raise TypeError(
            f"rename must be a function, or map strings to strings or None, but got {rename!r}."
        )
    return {old.strip("."): new and new.strip(".") for old, new in (rename or {}).items()}


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Each start of a dotted name, longest first, with the rest."""
    parts = name.split(".")
    for length in range(len(parts), -1, -1):
        yield ".".join(parts[:length]), ".".join(parts[length:])


def _replace_prefix(name: str, targets: Mapping[str, str | None]) -> str | None:
    for start, rest in _splits(name) if targets else ():
        for spelling in (start, wrappers.plain_name(start)):
            if spelling in targets:
                target = targets[spelling]
                return None if target is None else joined(target, rest)
    return name
