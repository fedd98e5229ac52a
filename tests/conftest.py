import jax
import pytest

from tests import compiling
from tests.backends.cuda import emulation

pytest_plugins = ["tests.sampling"]

# Catch silent broadcasts, and let a GPU's products be compared with float64 (its default is TF32).
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")

# These judge the accuracy of compiled code, or run long enough to need it fast.
OPTIMISED = {"test_gelu.py", "examples", "demo"}


def pytest_runtest_setup(item):
    is_xlas_conformance = item.path.name == "test_conformance.py" and "xla" in item.name
    compiling.hurry(OPTIMISED.isdisjoint(item.path.parts[-2:]) and not is_xlas_conformance)


@pytest.fixture
def cuda():
    """Lets `implementation="cuda"` run, in emulation where there is no GPU."""
    with emulation.emulated():
        yield


@pytest.fixture(autouse=True)
def _cuda_where_it_is_named(request):
    parameters = getattr(request.node, "callspec", None) and request.node.callspec.params
    if parameters and parameters.get("implementation", parameters.get("name")) == "cuda":
        request.getfixturevalue("cuda")
