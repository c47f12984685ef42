"""Arrays in anonymous mappings: they grow where they are, and go back to the system when freed."""

import ctypes
import mmap
import os
import weakref

import numpy as np

from tensorwire_server.core.spec import Array, Spec

# Smaller arrays come from the heap, which is quicker since it reuses its pages.
LARGE_BYTES = 8 << 20
# A mapping has address space for this many times its first size. That takes no memory, and is not
# charged even with overcommit off. All mappings together have at most this many times the budget.
RESERVE_FACTOR = 64
# A search of a large corpus is slowed by misses of the TLB unless it has pages of this size.
HUGE_PAGE_BYTES = 2 << 20

_PHYSICAL_BYTES = mmap.PAGESIZE * os.sysconf("SC_PHYS_PAGES")
_PROT_NONE = 0
_MAP_FAILED = ctypes.c_void_p(-1).value

# Python's mmap module cannot make part of a mapping accessible.
_libc = ctypes.CDLL(None)
_RANGE = (ctypes.c_void_p, ctypes.c_size_t)
_libc.mmap.argtypes = [*_RANGE, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.mmap.restype = ctypes.c_void_p
_libc.mprotect.argtypes = _libc.madvise.argtypes = [*_RANGE, ctypes.c_int]
_libc.munmap.argtypes = _RANGE


class Mapping:
    """Address space, whose start is usable. It is unmapped once no array refers to it."""

    def __init__(self, reserve: int) -> None:
        self.reserve = reserve
        length, flags = reserve + HUGE_PAGE_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANON
        start = _libc.mmap(None, length, _PROT_NONE, flags, -1, 0)
        if start == _MAP_FAILED:
            raise MemoryError(f"cannot reserve {reserve:,} bytes of address space")
        weakref.finalize(self, _libc.munmap, start, length).atexit = False
        self._address = start + -start % HUGE_PAGE_BYTES
        self._usable = 0
        if hasattr(mmap, "MADV_HUGEPAGE"):
            _libc.madvise(start, length, mmap.MADV_HUGEPAGE)

    @classmethod
    def for_growth(cls, nbytes: int) -> "Mapping":
        try:
            return cls(max(min(RESERVE_FACTOR * nbytes, _PHYSICAL_BYTES), 2 * nbytes))
        except MemoryError:  # As under `ulimit -v`.
            return cls(nbytes)

    @staticmethod
    def of(array: Array) -> "Mapping | None":
        """The mapping that ``array`` is the start of."""
        owner: object = array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, Mapping) and array.ctypes.data == owner._address:
            return owner if array.flags.c_contiguous else None
        return None

    def array(self, spec: Spec) -> Array:
        """Its start as such an array. Earlier ones share those bytes, and stay valid.

        No page beyond the array is accessible, so even huge pages take no more than its size.
        """
        assert spec.nbytes <= self.reserve
        if spec.nbytes > self._usable:
            if _libc.mprotect(self._address, spec.nbytes, mmap.PROT_READ | mmap.PROT_WRITE):
                raise MemoryError(f"cannot allocate {spec.nbytes:,} bytes")
            self._usable = spec.nbytes
        return np.asarray(self)[: spec.nbytes].view(spec.dtype).reshape(spec.shape)

    def truncate(self, nbytes: int) -> None:
        """Gives back the pages after the first ``nbytes``, which nobody may read again."""
        kept = nbytes + -nbytes % mmap.PAGESIZE
        if kept < self._usable:
            _libc.madvise(self._address + kept, self._usable - kept, mmap.MADV_DONTNEED)
            _libc.mprotect(self._address + kept, self._usable - kept, _PROT_NONE)
            self._usable = kept

    @property
    def __array_interface__(self) -> dict[str, object]:
        data = (self._address, False)
        return {"version": 3, "shape": (self._usable,), "typestr": "|u1", "data": data}


def trim_heap() -> None:
    """glibc keeps the free pages that lie between small arrays, unless it is asked for them."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def empty(spec: Spec) -> Array:
    """An array that the store can take over, and add rows to without copying a large one."""
    if spec.nbytes < LARGE_BYTES:
        return np.empty(spec.shape, spec.dtype)
    return Mapping.for_growth(spec.nbytes).array(spec)
