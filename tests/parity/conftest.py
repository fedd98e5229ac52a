import pytest
import torch


@pytest.fixture(autouse=True)
def one_torch_thread():
    """On tensors this small, PyTorch's threads spend their time waiting for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
