"""A stand-in for CuPy that refuses what CuPy refuses, and a little more.

The lists name only what CuPy 14 has. Check its reference before adding to one.
"""

import operator
import types
import weakref

import numpy as np

_FUNCTIONS = """
    abs absolute add all any arange argmax argmin argpartition argsort around ascontiguousarray
    bincount bitwise_and bitwise_or bitwise_xor broadcast_to ceil clip column_stack concatenate
    copy copysign copyto count_nonzero cumsum diff divide dot einsum equal exp exp2 expand_dims
    expm1 eye flatnonzero flip floor floor_divide fmax fmin frexp full full_like greater
    greater_equal hstack hypot isfinite isin isinf isnan ldexp left_shift less less_equal lexsort
    log log1p log2 logaddexp logical_and logical_not logical_or matmul max maximum mean median min
    minimum moveaxis multiply nan_to_num nanmax nanmin negative nextafter nonzero not_equal ones
    ones_like outer pad partition power prod put_along_axis ravel reciprocal repeat reshape
    right_shift rint roll searchsorted sign signbit sort sqrt square squeeze stack subtract sum
    swapaxes take take_along_axis tanh tile transpose trunc unique vstack where zeros zeros_like
""".split()  # noqa: SIM905
_METHODS = """
    all any argmax argmin argsort astype clip copy cumsum dot fill flatten max mean min nonzero
    prod ravel repeat reshape sort squeeze sum swapaxes take transpose view
""".split()  # noqa: SIM905
_CONSTANTS = """
    bool_ dtype finfo float16 float32 float64 iinfo inf int8 int16 int32 int64 intp nan newaxis
    result_type uint8 uint16 uint32 uint64
""".split()  # noqa: SIM905
_ATTRIBUTES = ("dtype", "flags", "itemsize", "nbytes", "ndim", "shape", "size", "strides")
_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
_OTHER_OPERATORS = ("lt", "le", "eq", "ne", "gt", "ge", "neg", "abs", "invert")
_MISSING_KEYWORDS = {"where", "initial", "mode", "subok"}

# Poison on each side of an allocation, which shows a stray write. It is also CuPy's alignment.
GUARD_BYTES = 256


class DeviceArray:
    """An array that NumPy cannot read by accident."""

    # Makes NumPy's functions refuse it, and NumPy's scalars defer to its operators.
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, memory):
        self.memory = memory

    def __array__(self, *args, **kwargs):
        raise TypeError("implicit conversion of a device array to NumPy is not allowed")

    @property
    def data(self):
        return types.SimpleNamespace(ptr=self.memory.ctypes.data)

    def __dlpack__(self, **options):
        return self.memory.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.memory.__dlpack_device__()

    @property
    def T(self):  # noqa: N802
        return DeviceArray(self.memory.T)

    def __getitem__(self, index):
        return _viewing([self], _wrapped(self.memory[_unwrapped(index, host_allowed=True)]))

    def __setitem__(self, index, value):
        if isinstance(value, list | tuple):
            raise TypeError("a sequence cannot be assigned to a device array")
        self.memory[_unwrapped(index, host_allowed=True)] = _unwrapped(value)

    def __iter__(self):
        return (self[row] for row in range(len(self)))

    def __repr__(self):
        return f"DeviceArray({self.memory!r})"

    def item(self):
        return self.memory.item()


def _unwrapped(value, host_allowed=False):
    if isinstance(value, DeviceArray):
        return value.memory
    if isinstance(value, list | tuple):
        return type(value)(_unwrapped(item, host_allowed) for item in value)
    if isinstance(value, np.ndarray) and not host_allowed:
        raise TypeError("a host array cannot be mixed with device arrays")
    return value


def _wrapped(result):
    """Reductions give 0-d device arrays, not scalars."""
    if isinstance(result, list | tuple):
        return tuple(map(_wrapped, result))
    return None if result is None else DeviceArray(np.asarray(result))


def _viewing(arguments, result):
    """As in CuPy, a view keeps alive the array that it is a view of."""
    source = arguments[0] if arguments else None
    if isinstance(source, DeviceArray) and isinstance(result, DeviceArray):
        result.base = source if np.may_share_memory(source.memory, result.memory) else None
    return result


def _on_device(function):
    def call(*args, **kwargs):
        if missing := _MISSING_KEYWORDS & kwargs.keys():
            raise TypeError(f"CuPy has no keyword {missing.pop()}")
        unwrapped = {name: _unwrapped(value) for name, value in kwargs.items()}
        return _viewing(args, _wrapped(function(*_unwrapped(args), **unwrapped)))

    return call


for _name in _ATTRIBUTES:
    setattr(DeviceArray, _name, property(operator.attrgetter(f"memory.{_name}")))
for _name in _METHODS:
    setattr(DeviceArray, _name, _on_device(getattr(np.ndarray, _name)))
for _name in (*(side + name for name in _BINARY for side in ("", "r", "i")), *_OTHER_OPERATORS):
    setattr(DeviceArray, f"__{_name}__", _on_device(getattr(np.ndarray, f"__{_name}__")))
for _kind in (bool, int, float, len):
    setattr(DeviceArray, f"__{_kind.__name__}__", lambda self, kind=_kind: kind(self.memory))


class ArrayModule:
    """What ``ctx.xp`` is under the emulator. ``poison`` is the byte that unfilled arrays hold."""

    ndarray = DeviceArray

    def __init__(self, poison, guard):
        self.poison = poison
        self._guard = guard
        self._allocations = weakref.WeakValueDictionary()
        vars(self).update({name: getattr(np, name) for name in _CONSTANTS})
        vars(self).update({name: _on_device(getattr(np, name)) for name in _FUNCTIONS})

    def empty(self, shape, dtype=float):
        nbytes = int(np.prod(shape, dtype=object)) * np.dtype(dtype).itemsize
        raw = np.full(nbytes + 2 * self._guard, self.poison, np.uint8)
        self._allocations[id(raw)] = raw
        return DeviceArray(raw[self._guard : self._guard + nbytes].view(dtype).reshape(shape))

    def empty_like(self, array, dtype=None):
        return self.empty(_unwrapped(array).shape, dtype or array.dtype)

    def asarray(self, array, dtype=None):
        """As in CuPy, this uploads a host array."""
        if isinstance(array, DeviceArray):
            return array.astype(dtype or array.dtype, copy=False)
        array = np.asarray(array, dtype)
        device = self.empty(array.shape, array.dtype.newbyteorder("="))
        device.memory[...] = array
        return device

    def was_overrun(self, array):
        """Whether the bytes beside ``array``'s allocation have changed."""
        raw = self._allocations.get(id(array.memory.base))
        if raw is None or not self._guard:
            return False
        guards = raw[: self._guard].tobytes() + raw[-self._guard :].tobytes()
        return guards.count(self.poison) != len(guards)
