import pytest
import torch

from tests.checkpoint.models import to_bytes


@pytest.fixture
def write(tmp_path):
    """Put bytes, or what `torch.save` makes of anything else, in a file with no suffix."""

    def write(value, name="checkpoint", **options):
        path = tmp_path / name
        path.write_bytes(value if type(value) is bytes else to_bytes(torch.save, value, **options))
        return path

    return write
