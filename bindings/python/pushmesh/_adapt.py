"""What the native module asks about arguments that its fast paths do not know.

NumPy and torch are never imported here: an object of theirs implies that they are loaded.
"""

import contextlib
import sys
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ._errors import InvalidArgument
from ._types import TensorLike


class Protocols(NamedTuple):
    """How objects of one type export their memory."""

    exchange_api: object
    has_dlpack: bool
    is_torch: bool
    is_numpy: bool


def derives(cls: type, module: str, name: str) -> bool:
    return issubclass(cls, getattr(sys.modules.get(module), name, ()))


def _has_known_layout(cls: type) -> bool:
    """Whether these are NumPy arrays whose fields native/import.c can read."""
    if not derives(cls, "numpy", "ndarray"):
        return False
    numpy = sys.modules["numpy"]
    same_export = getattr(cls, "__dlpack__", None) is getattr(numpy.ndarray, "__dlpack__", ())
    return same_export and numpy.__version__.startswith(("1.", "2."))


def protocols(cls: type) -> Protocols:
    return Protocols(
        getattr(cls, "__dlpack_c_exchange_api__", None),
        hasattr(cls, "__dlpack__"),
        derives(cls, "torch", "Tensor"),
        _has_known_layout(cls),
    )


def collect(argument: object, name: str) -> tuple[tuple[object, ...], tuple[object, ...] | None]:
    """Returns the tensors in a collection, and their keys if it has any."""
    if type(argument) is dict or isinstance(argument, Mapping):
        items = dict(argument)
        return tuple(items.values()), tuple(items)
    if hasattr(argument, "__cuda_array_interface__"):
        return (argument,), None
    if isinstance(argument, Iterable) and not isinstance(argument, str | set | frozenset):
        return tuple(argument), None
    raise InvalidArgument(
        f"{name} must be a tensor, or a list or dict of tensors, not {type(argument).__name__}"
    )


def in_order(numbers: Iterable[int], name: str) -> tuple[int, ...]:
    """Returns the items of a list, range or array. The native module checks each of them."""
    if not isinstance(numbers, str | bytes | set | frozenset | Mapping):
        with contextlib.suppress(TypeError):  # Also from a 0-d array.
            return tuple(numbers)
    raise InvalidArgument(f"{name} must be a list of integers, not {numbers!r:.80}")


def adapt(
    tensor: TensorLike, writable: bool, cause: Exception | None
) -> tuple[TensorLike, str | None, bool]:
    """Returns a substitute for a tensor that could not be viewed, or raises the reason.

    With it come the name of its real dtype, if the substitute only holds the bits, and whether
    the substitute is a copy.
    """
    if derives(type(tensor), "torch", "Tensor"):
        return _adapt_torch(tensor, writable), None, tensor.is_conj() or tensor.is_neg()
    if derives(type(tensor), "numpy", "ndarray") or derives(type(tensor), "numpy", "generic"):
        dtype = tensor.dtype
        if dtype.type.__module__.startswith("ml_dtypes"):
            bits = sys.modules["numpy"].asarray(tensor).view(f"u{dtype.itemsize}")
            return bits, dtype.name, False
        if dtype.kind not in "biufc":
            raise InvalidArgument(f"its elements are {dtype}, not numbers")
        if not writable:
            # Foreign byte order, or strides that are not whole elements.
            return tensor.astype(dtype.newbyteorder("="), order="C"), None, True
    if cause is None and (interface := getattr(tensor, "__cuda_array_interface__", None)):
        from ._cuda_arrays import view  # Which needs the native module, as that does this one.

        return view(tensor, interface, writable), None, False
    raise cause or InvalidArgument(
        f"{type(tensor).__name__} is not a tensor: use a NumPy array, a torch tensor, "
        "or another object with DLPack, the buffer protocol or the CUDA Array Interface"
    )


def _adapt_torch(tensor: TensorLike, writable: bool) -> TensorLike:
    if tensor.layout != sys.modules["torch"].strided:
        raise InvalidArgument(f"its layout is {tensor.layout}: use to_dense()")
    if writable and (tensor.is_conj() or tensor.is_neg()):
        raise InvalidArgument(
            "it is a conjugated or negated view: use resolve_conj() and resolve_neg()"
        )
    return tensor.detach().resolve_conj().resolve_neg()


def dtype_name(dtype: object) -> str:
    """Returns the name of a dtype that is given as a string, or as NumPy's or torch's."""
    if isinstance(dtype, str) or derives(type(dtype), "torch", "dtype"):
        return str(dtype)
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(dtype, type | numpy.dtype) and numpy.dtype(dtype).isnative:
        return str(numpy.dtype(dtype).name)
    raise InvalidArgument(
        f"dtype must be a name such as 'float32', or a native NumPy or torch dtype, not {dtype!r}"
    )
