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

import functools
import operator
import re
from collections.abc import Callable, Iterable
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

_DTYPES = {element.c_name: dtype for dtype, element in TYPES.items()} | {
    "int": np.dtype(np.int32),
    "unsigned": np.dtype(np.uint32),
}
_RANGES = {t: range(np.iinfo(t).min, np.iinfo(t).max + 1) for t in TYPES if t.kind in "iu"}
_INTEGERS = (int, np.integer)
_NULL = np.uint64(0)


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

    def launch(self, variant: "Variant", grid: Dim3, block: Dim3, arguments: list[Any]) -> None: ...


class _Parameter(NamedTuple):
    name: str
    is_pointer: bool
    # None for a pointer to void.
    dtype: DType | None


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
        if len(arguments) != len(self.parameters):
            expected = ", ".join(parameter.name for parameter in self.parameters)
            raise TypeError(f"{self.expression} takes ({expected}), got {len(arguments)} arguments")
        typed = list(map(operator.call, self._converters(ctx.xp.ndarray), arguments))
        if 0 not in (grid := _dim3(grid)):
            cast(_Launcher, ctx.backend).launch(self, grid, _dim3(block), typed)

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

    @functools.cache  # noqa: B019
    def _converters(self, array_type: type[Any]) -> list[Callable[[Any], Any]]:
        """A function for each parameter, which checks a value and gives what the driver takes.

        A small call spends most of its time in launches, so these do as little as they can.
        """

        def of_number(name: str, dtype: DType) -> Callable[[Any], Any]:
            fitting, scalar = _RANGES.get(dtype, range(0)), dtype.type

            def convert(value: Any) -> Any:
                if type(value) is int and value in fitting:
                    return scalar(value)
                if (number := _number(value, dtype)) is None:
                    raise TypeError(f"{self.expression}: {name} must fit in {dtype}, got {value!r}")
                return number

            return convert

        def of_array(name: str, dtype: DType | None) -> Callable[[Any], Any]:
            def convert(value: Any) -> Any:
                if value is None:
                    return _NULL
                if not isinstance(value, array_type):
                    kind = type(value)
                    fault = f"be a device array, got {kind.__module__}.{kind.__name__}"
                elif dtype is not None and value.dtype != dtype:
                    fault = f"hold {dtype}, got {value.dtype}"
                elif not value.flags.c_contiguous:
                    fault = f"be contiguous, got strides {value.strides} for shape {value.shape}"
                else:
                    return value
                raise TypeError(f"{self.expression}: {name} must {fault}")

            return convert

        return [
            of_array(name, dtype) if is_pointer or dtype is None else of_number(name, dtype)
            for name, is_pointer, dtype in self.parameters
        ]


def _number(value: Any, dtype: DType) -> Any:
    """``value`` as a scalar of ``dtype``, or None if that takes more than rounding a float."""
    if dtype.kind == "f":
        fits = isinstance(value, (*_INTEGERS, float, np.floating))
    elif dtype.kind == "b":
        fits = isinstance(value, bool | np.bool_)
    else:
        fits = isinstance(value, _INTEGERS) and int(value) in _RANGES[dtype]
    return dtype.type(value) if fits else None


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
