"""What `?` and the tab key show."""

import inspect
from importlib import metadata

import pytest
from flax import nnx
from IPython.core.completer import provisionalcompleter
from IPython.core.interactiveshell import InteractiveShell

import fnrnn


@pytest.fixture(scope="module")
def shell():
    yield InteractiveShell.instance(user_ns={"fnrnn": fnrnn})
    InteractiveShell.clear_instance()


@pytest.mark.parametrize("package", ["fnrnn", "fnrnn.linen"])
@pytest.mark.parametrize("name", fnrnn.linen.__all__)
def test_a_question_mark_shows_every_argument_and_its_meaning(shell, package, name):
    found = shell.object_inspect(f"{package}.{name}")
    arguments = inspect.signature(shell.ev(f"{package}.{name}")).parameters.keys() - {
        "parent",
        "name",
    }
    assert "implementation" in arguments
    for argument in arguments:
        assert argument in found["init_definition"]
        assert f"\n    {argument}: " in found["docstring"]


def test_a_layer_and_a_subclass_keep_their_own_signatures():
    class Mine(fnrnn.GRU):
        def __init__(self, size):
            super().__init__(size, size, rngs=nnx.Rngs(0))

    assert list(inspect.signature(Mine).parameters) == ["size"]
    assert list(inspect.signature(Mine(2)).parameters)[:2] == ["input", "hx"]


@pytest.mark.parametrize("use_jedi", [True, False])
def test_linen_offers_only_its_modules(shell, use_jedi):
    shell.Completer.use_jedi, typed = use_jedi, "fnrnn.linen."
    with provisionalcompleter():
        offered = {
            c.text.rpartition(".")[2] for c in shell.Completer.completions(typed, len(typed))
        }
    assert offered == set(fnrnn.linen.__all__)


def test_version():
    assert fnrnn.__version__ == metadata.version("fnrnn")
