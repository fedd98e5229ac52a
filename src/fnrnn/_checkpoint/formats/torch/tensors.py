"""Recognises the placeholders that stand for tensors, and finds their bytes."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from fnrnn._checkpoint.contents import DTYPES, Refused, Stored, as_sizes, parsing
from fnrnn._checkpoint.formats.torch.inert_pickle import PERSISTENT, Pickled, Placeholder, as_dict
from fnrnn._checkpoint.limits import MAX_DEPTH, check_limit
from fnrnn._errors import CheckpointError

_STORAGE_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
_STRIDED = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")
_AROUND_A_TENSOR = (
    "Parameter",
    "_rebuild_parameter",
    "_rebuild_parameter_with_state",
    "_rebuild_device_tensor_from_cpu_tensor",
    "_rebuild_device_tensor_from_numpy",
    "_rebuild_xla_tensor",
)
_UNREADABLE = {
    "_rebuild_sparse_tensor": "is sparse; save tensor.to_dense()",
    "_rebuild_qtensor": "is quantised; save the model before quantisation",
    "_rebuild_nested_tensor": "is a nested tensor; save its parts",
    "_rebuild_meta_tensor_no_storage": "is on the meta device, so it has no values",
    "_rebuild_wrapper_subclass": "is a tensor subclass such as DTensor; save a plain tensor",
}


@dataclass(frozen=True)
class Storage:
    """`size` bytes that tensors view. `view(verify)` gives them, checksummed if asked."""

    name: Hashable
    size: int
    view: Callable[[bool], memoryview]


def storage_dtype(persistent_id: tuple[Pickled, ...]) -> np.dtype | None:
    """The dtype of ("storage", class, key, device, size). The device does not matter."""
    name = persistent_id[1].name.rpartition(".")[2].removesuffix("Storage")
    return DTYPES.get(_STORAGE_DTYPES.get(name, ""))


@dataclass(frozen=True)
class TensorBuilder:
    """Makes tensors from placeholders, given the way from a persistent id to its storage."""

    find_storage: Callable[[tuple[Pickled, ...]], Storage]
    big_endian: bool

    def build(self, value: Placeholder, depth: int = 0) -> Stored | Refused | None:
        """The tensor that `value` stands for, or None if it is something else."""
        check_limit(depth, MAX_DEPTH, "levels of nesting")
        module, _, function = value.name.rpartition(".")
        if not value.args:
            return None
        if module.startswith("numpy.") and function == "_reconstruct":
            return _numpy_array(*value.state[1:])
        if module.startswith("numpy.") and function == "_frombuffer":
            data, dtype, shape, order = value.args[:4]
            if order not in ("C", "F"):
                return Refused("is a NumPy array with permuted axes; save a contiguous copy")
            return _numpy_array(shape, dtype, order == "F", data)
        if module not in ("torch._utils", "torch._tensor", "torch.tensor", "torch.nn.parameter"):
            return None
        if function in _STRIDED:
            return self._strided(value.args, has_dtype=function.endswith("v3"))
        if function in _AROUND_A_TENSOR:
            return self.build(value.args[0], depth + 1)
        if function.startswith("_rebuild_from_type"):  # a subclass, or a tensor with attributes
            return self.build(Placeholder(value.args[0].name, value.args[2]), depth + 1)
        if function.startswith("_rebuild"):
            return Refused(_UNREADABLE.get(function, f"is made by {function!r}, which is unknown"))
        return None

    def _strided(self, args: tuple[Pickled, ...], has_dtype: bool) -> Stored | Refused:
        reference = args[0]
        if reference.name == "torch.storage._load_from_bytes":
            return Refused("was pickled without torch.save; save it with that")
        if reference.name != PERSISTENT:
            raise CheckpointError("the file is damaged: a tensor has no storage.")
        if has_dtype:
            dtype = DTYPES.get(args[6].name.removeprefix("torch."))
        else:
            dtype = storage_dtype(reference.args)
        if dtype is None:
            name = (args[6] if has_dtype else reference.args[1]).name
            return Refused(f"has the unsupported type {name!r}")
        storage = self.find_storage(reference.args)
        (offset,) = as_sizes(args[1:2], "offsets")
        shape, strides = as_sizes(args[2], "sizes"), as_sizes(args[3], "strides")
        rest = args[7:] if has_dtype else args[6:]
        flags = as_dict(rest[0]) if rest else {}
        count, width = math.prod(shape), dtype.itemsize
        last = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        if count and (last + 1) * width > storage.size:
            raise CheckpointError(
                f"the file is truncated or damaged: a tensor of shape {shape} reaches byte "
                f"{(last + 1) * width:,} of a storage that has {storage.size:,}."
            )

        def read() -> np.ndarray:
            with parsing("a tensor"):
                if not count:
                    return np.empty(shape, dtype)
                # Checking a larger storage would read what was not asked for.
                data = storage.view(count * width >= storage.size)
                steps = [s * width if n > 1 else 0 for n, s in zip(shape, strides, strict=True)]
                array = np.ndarray(shape, dtype, data, offset * width, steps).copy()
                if self.big_endian:
                    array.view(f"u{width}" if dtype.kind != "c" else dtype).byteswap(inplace=True)
                # PyTorch conjugates and negates lazily, and saves the flags.
                if flags.get("conj"):
                    np.conjugate(array, out=array)
                return np.negative(array, out=array) if flags.get("neg") else array

        return Stored(shape, dtype, read, (storage.name, offset, shape, strides) if count else None)


def _numpy_array(shape: Pickled, dtype: Placeholder, fortran: bool, data: Pickled) -> Stored | None:
    code = dtype.args[0] if dtype.args else None
    if not (isinstance(code, str) and code[:1] in tuple("biufc") and code[1:].isdigit()):
        return None
    if isinstance(data, Placeholder):  # protocol 2 has no bytes, and calls a function for them
        data = data.args[0] if data.args else b""
    if isinstance(data, str):
        data = data.encode("latin-1")
    order = ">" if dtype.state[1] == ">" else "<"
    array = np.frombuffer(data, order + code)
    return Stored.of(array.reshape(as_sizes(shape, "sizes"), order="F" if fortran else "C"))
