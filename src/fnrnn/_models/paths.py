"""Dotted names, such as `encoder.gru.weight_hh_l0`. The model itself has the empty name."""


def joined(*parts: str) -> str:
    """One name from its parts, of which any may be empty."""
    return ".".join(filter(None, parts))


def owner(name: str) -> str:
    """All of a name but its last part."""
    return name.rpartition(".")[0]


def attribute(name: str) -> str:
    """The last part of a name."""
    return name.rpartition(".")[2]
