import numpy as np
import pytest

import fnrnn
from tests.checkpoint.models import rezip, to_bytes


def test_layouts_are_honoured_and_objects_are_not_unpickled(write):
    base = np.arange(6.0).reshape(2, 3)
    arrays = {"fortran": base.T, "big": base.astype(">i2"), "scalar": base[1, 2], "none": base[:0]}
    path = write(to_bytes(lambda file: np.savez(file, **arrays, objects=np.array([{}]))))
    with pytest.warns(UserWarning, match="'objects' has dtype object"):
        found = fnrnn.read_tensors(path)
    np.testing.assert_equal(found, arrays)
    assert found["big"].dtype == np.int16


def test_shape_must_fit_the_bytes(write):
    data = to_bytes(lambda file: np.savez(file, a=np.ones((2, 3))))
    path = write(rezip(data, lambda name, member: member.replace(b"(2, 3)", b"(2, 2)")))
    with pytest.raises(fnrnn.CheckpointError, match="takes 32 bytes, but there are 48"):
        fnrnn.read_tensors(path)
