"""The pytest plugin that keeps `scripts/test` short.

It leaves out the tests marked `slow`, and runs a fixed sample of each other test's cases. Nothing
is left out with `--all`, `-k` or `-m`, nor from a file or a test that the command names.
"""

import math
import zlib
from collections import Counter, defaultdict

import pytest

CASES_PER_SAMPLE = 8


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests, and every case")


# First, since pytest-xdist then adds its groups to the names.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.option.all or config.option.keyword or config.option.markexpr:
        return
    folder = config.invocation_params.dir
    named = {(folder / argument.partition("::")[0]).resolve() for argument in config.args}
    kept, files = set(), defaultdict(lambda: defaultdict(list))
    for item in items:
        if item.path.resolve() in named:
            kept.add(item)
        elif not item.get_closest_marker("slow"):
            files[item.path][item.nodeid.partition("[")[0]].append(item)
    for tests in files.values():
        uses_in_file = Counter()
        for cases in tests.values():
            kept.update(sample(cases, uses_in_file))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def sample(cases, uses_in_file):
    """Some of one test's cases, with as many different values of its parameters as fit.

    Among equals it takes the values that the file has used least, so back ends take turns.
    """
    chosen, uses = [], Counter()

    def staleness(case):
        values = _values(case)
        shuffled = zlib.crc32(case.name.encode())
        return sum(uses[v] for v in values), sum(uses_in_file[v] for v in values), shuffled

    for _ in range(math.ceil(len(cases) / CASES_PER_SAMPLE)):
        chosen.append(min((case for case in cases if case not in chosen), key=staleness))
        uses.update(_values(chosen[-1]))
        uses_in_file.update(_values(chosen[-1]))
    return chosen


def _values(case):
    parameters = case.callspec.params if hasattr(case, "callspec") else {}
    return [
        (name, value if isinstance(value, str | int) else id(value))
        for name, value in parameters.items()
    ]
