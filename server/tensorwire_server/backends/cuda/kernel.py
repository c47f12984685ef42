"""Declares CUDA kernels, and launches them with checked arguments.

At module level of an ``*on_cuda.py``, where the tests find and compile every variant::

    SOURCE = Source(__file__, "scale.cu", THREADS=256)
    SCALE = Kernel(SOURCE, "scale", product(FLOATS, (1, 4)))

    SCALE[x.dtype, 4](ctx, blocks(x.size, 4 * 256), 256, x, out, x.size, 0.5)

for this in ``scale.cu``::

    template <typename T, int N>
    __global__ void __launch_bounds__(THREADS) scale(const T* x, T* out, i64 size, T factor)

The driver copies argument bytes blindly, so the declaration is read here: numbers are converted to
the declared type, arrays must match theirs, and None is a null pointer. A parameter's type is
therefore one word: a name in `TYPES`, a template parameter, or ``void`` for any array.
"""

import ctypes
import functools
import operator
import re
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias, cast

import numpy as np

from tensorwire_server.core.context import Context
from tensorwire_server.core.dtypes import TYPES
from tensorwire_server.core.spec import Array, DType

Dim3: TypeAlias = tuple[int, int, int]
Extent: TypeAlias = int | tuple[int, ...]

FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
WARP = 32
# The widest load that a thread can make, in bytes.
PACK_BYTES = 16
COMPILE_OPTIONS = ("--std=c++17",)
# Each packed argument starts a slot of this size.
SLOT_BYTES = 8

_DTYPES = {element.c_name: dtype for dtype, element in TYPES.items()} | {
    "int": np.dtype(np.int32),
    "unsigned": np.dtype(np.uint32),
}


def blocks(count: int, per_block: int) -> int:
    """How many blocks cover ``count`` items."""
    return -(-count // per_block)


def packed(width: int, *arrays: Array) -> bool:
    """Whether every run of ``width`` elements in ``arrays`` is made of aligned 16-byte packs."""
    return all(
        (cast(Any, array.data).ptr | width * array.itemsize) % PACK_BYTES == 0 for array in arrays
    )


class Source:
    """One program: common.cuh, then ``constants`` as ints or doubles, then ``files`` in order.

    The files are named relative to the module ``beside``, and have no ``#include``.
    """

    def __init__(self, beside: str, *files: str, **constants: float) -> None:
        self.paths = [Path(beside).parent / file for file in files]
        self.name = f"{self.paths[-1].parent.name}/{self.paths[-1].name}"
        self._constants = constants

    @functools.cached_property
    def text(self) -> str:
        def read(path: Path) -> str:
            return f'#line 1 "{path.name}"\n{path.read_text("utf-8")}'

        constants = [
            f"constexpr {'double' if isinstance(value, float) else 'int'} {name} = {value};"
            for name, value in self._constants.items()
        ]
        common = read(Path(__file__).with_name("common.cuh"))
        types = "#define EACH_TYPE(X) " + " ".join(f"X({n}, {name})" for n, name in TYPES.values())
        text = "\n".join([types, common, *constants, *map(read, self.paths)])
        # CuPy writes it to a file in the locale's encoding, which may lack a comment's symbols.
        return text.encode("ascii", "replace").decode()


class Kernel:
    """A ``__global__`` function. ``kernel[arguments]`` is one of a template's `Variant`s.

    Each item of ``variants`` is a template argument or a tuple of them: NumPy types, integers,
    bools, or C++ names as text.
    """

    def __init__(self, source: Source, name: str, variants: Iterable[Any] = ((),)) -> None:
        self.source = source
        self.name = name
        self.variants = {key: Variant(self, key) for key in map(_spelled, variants)}
        self._as_asked: dict[Any, Variant] = {}

    def __getitem__(self, arguments: Any) -> "Variant":
        if (variant := self._as_asked.get(arguments)) is None:
            variant = self._as_asked[arguments] = self.variants[_spelled(arguments)]
        return variant

    def __call__(self, ctx: Context, grid: Extent, block: Extent, *arguments: Any) -> None:
        """Launches a kernel that is not a template."""
        self.variants[()](ctx, grid, block, *arguments)

    @functools.cached_property
    def declaration(self) -> tuple[list[str], list[list[str]]]:
        """The names of the template's parameters, and the words of each of the function's."""
        code = re.sub(r"//.*|/\*[\s\S]*?\*/", "", self.source.text)
        pattern = rf"(?:template\s*<([^<>]*)>\s*)?__global__[^;{{]*?\b{self.name}\s*\(([^)]*)\)"
        if (found := re.search(pattern, code)) is None:
            raise LookupError(f"{self.source.name} has no kernel {self.name}")
        template, function = (
            [re.findall(r"\w+|\*", item) for item in group.split(",") if item.strip()]
            for group in found.groups("")
        )
        return [words[-1] for words in template], function


class _Launcher(Protocol):
    """The part of `CudaBackend` that a kernel needs."""

    def launch(self, variant: "Variant", grid: Dim3, block: Dim3, arguments: Any) -> None: ...


class _Parameter(NamedTuple):
    name: str
    is_pointer: bool
    # None for a pointer to void.
    dtype: DType | None

    @property
    def code(self) -> str:
        """Its type, for `struct`."""
        return "P" if self.is_pointer or self.dtype is None else self.dtype.char


@dataclass(frozen=True, eq=False)
class Variant:
    """One instantiation of a kernel."""

    kernel: Kernel
    template_arguments: tuple[str, ...]

    @property
    def expression(self) -> str:
        """Its name in C++."""
        arguments = ", ".join(self.template_arguments)
        return f"{self.kernel.name}<{arguments}>" if arguments else self.kernel.name

    def __call__(self, ctx: Context, grid: Extent, block: Extent, *arguments: Any) -> None:
        """Queues it on the call's stream. An empty grid does nothing."""
        if 0 not in (grid := _dim3(grid)):
            launcher: _Launcher = ctx.backend  # type: ignore[assignment]
            launcher.launch(self, grid, _dim3(block), arguments)

    def pack(self, array_type: type[Any], arguments: Sequence[Any]) -> bytes:
        """The checked arguments, a slot for each. A small call spends much of its time here."""
        layout, pointers, others = self._layout
        if len(values := list(arguments)) != len(self.parameters):
            expected = ", ".join(parameter.name for parameter in self.parameters)
            raise TypeError(f"{self.expression} takes ({expected}), got {len(values)} arguments")
        for place, dtype in pointers:
            if (value := values[place]) is None:
                values[place] = 0
            elif (
                isinstance(value, array_type)
                and (dtype is None or value.dtype == dtype)
                and value.flags.c_contiguous
            ):
                values[place] = value.data.ptr
            else:
                raise self._misfit(place, _array_fault(value, array_type, dtype))
        try:
            for place, convert in others:
                values[place] = convert(values[place])
            return layout.pack(*values)
        except (struct.error, TypeError):
            place = [*map(_fits, self.parameters, values)].index(False)
            fault = f"fit in {self.parameters[place].dtype}, got {values[place]!r}"
            raise self._misfit(place, fault) from None

    def _misfit(self, place: int, fault: str) -> TypeError:
        return TypeError(f"{self.expression}: {self.parameters[place].name} must {fault}")

    @functools.cached_property
    def _layout(self) -> tuple[struct.Struct, list[Any], list[Any]]:
        """How to pack, and the places of pointers and of the numbers that `struct` cannot check."""
        numbered = list(enumerate(self.parameters))
        slots = [f"{p.code}{SLOT_BYTES - struct.calcsize(p.code)}x" for p in self.parameters]
        return (
            struct.Struct("".join(slots)),
            [(place, each.dtype) for place, each in numbered if each.is_pointer],
            [(place, _CONVERTERS[p.code]) for place, p in numbered if p.code in _CONVERTERS],
        )

    @functools.cached_property
    def parameters(self) -> list[_Parameter]:
        names, declared = self.kernel.declaration
        bound = dict(zip(names, self.template_arguments, strict=True))
        parameters = []
        for *words, name in declared:
            ctype = " ".join(word for word in words if word not in ("const", "*", "__restrict__"))
            ctype = bound.get(ctype, ctype)
            if ctype != "void" and ctype not in _DTYPES:
                raise TypeError(f"{self.expression}: {name} must have a plain type, got {ctype}")
            parameters.append(_Parameter(name, "*" in words, _DTYPES.get(ctype)))
        return parameters


def _array_fault(value: Any, array_type: type[Any], dtype: DType | None) -> str:
    if not isinstance(value, array_type):
        return f"be a device array, got {type(value).__module__}.{type(value).__name__}"
    if dtype is not None and value.dtype != dtype:
        return f"hold {dtype}, got {value.dtype}"
    return f"be contiguous, got strides {value.strides} for shape {value.shape}"


def _flag(value: Any) -> Any:
    if not isinstance(value, bool | np.bool_):
        raise TypeError
    return value


# `struct` takes anything for a bool, and may refuse a float that rounds to infinity.
_CONVERTERS: dict[str, Any] = {"?": _flag, "f": lambda value: ctypes.c_float(value).value}


def _fits(parameter: _Parameter, value: Any) -> bool:
    try:
        convert = _CONVERTERS.get(parameter.code)
        struct.pack(parameter.code, convert(value) if convert else value)
    except (struct.error, TypeError):
        return False
    return True


def _spelled(arguments: Any) -> tuple[str, ...]:
    def spell(argument: Any) -> str:
        if isinstance(argument, bool | np.bool_):
            return str(argument).lower()
        if isinstance(argument, int | np.integer | str):
            return str(argument)
        return TYPES[np.dtype(argument)].c_name

    return tuple(map(spell, arguments if isinstance(arguments, tuple) else (arguments,)))


@functools.lru_cache(maxsize=1024, typed=True)
def _dim3(extent: Extent) -> Dim3:
    given = extent if isinstance(extent, tuple) else (extent,)
    x, y, z = map(operator.index, given + (1,) * (3 - len(given)))
    return x, y, z
