"""Compiled Numba kernels on disk, safe against crashes and against other processes.

Numba's own files are an index and numbered kernels, written with no lock and no sync. A cut file
fails every later load, and two processes can give one number to different signatures. Here each
kernel is one file, named by what it is for and led by its checksum. So writers need no lock, and a
file that is damaged is compiled and written again.
"""

import contextlib
import hashlib
import logging
import pickle
import secrets
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numba
from numba.core import caching, serialize

from tensorwire_server.backends.cpu.fingerprint import fingerprint

log = logging.getLogger(__name__)

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class KernelCache(caching.FunctionCache):  # type: ignore[misc]
    """In ``folder``, wherever the source lies, so that a new environment finds its kernels.

    Without a folder, it keeps nothing.
    """

    def __init__(self, kernel: Any, folder: Path | None) -> None:
        # Numba's own __init__ takes the folder from the source's path and from global settings.
        self._kernel, self._py_func = kernel, kernel.py_func
        self._impl = _Serializer(self._py_func)
        self._cache_file = _Files(folder or Path(), self._py_func.__name__)
        self._enabled = folder is not None

    def _index_key(self, signature: Any, codegen: Any) -> tuple[Any, ...]:
        return signature, codegen.magic_tuple(), fingerprint(self._kernel)

    @property
    def cache_path(self) -> str:
        return str(self._cache_file.folder)

    def load_overload(self, signature: Any, target: Any) -> Any:
        kernel = super().load_overload(signature, target)
        if kernel is None:  # Tells the log why a first call is slow.
            function = self._py_func
            log.info("compiling the kernel %s.%s, once", function.__module__, function.__name__)
        return kernel

    def save_overload(self, signature: Any, kernel: Any) -> None:
        if self._enabled and self._impl.check_cachable(kernel):
            key = self._index_key(signature, kernel.codegen)
            self._cache_file.save(key, self._impl.reduce(kernel))


class _Serializer(caching.CompileResultCacheImpl):  # type: ignore[misc]
    """Turns compiled kernels into bytes and back, and looks for no folder of its own."""

    def __init__(self, function: Any) -> None:
        self._lineno = function.__code__.co_firstlineno
        self._locator = SimpleNamespace(_py_file=function.__code__.co_filename)  # For warnings.


class _Files:
    """One function's kernels. A key is a signature, a CPU and the function's fingerprint."""

    def __init__(self, folder: Path, function: str) -> None:
        self.folder = folder
        self._function = function

    def load(self, key: Any) -> Any:
        path = self._path(key)
        try:
            data = path.read_bytes()
        except OSError:
            return None
        checksum, body = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        if hashlib.sha256(body).digest() != checksum:
            log.warning("the cached kernel %s is damaged, and will be replaced", path)
            return None
        saved_key, kernel = pickle.loads(body)
        return kernel if saved_key == key else None  # Two types may print alike.

    def save(self, key: Any, kernel: Any) -> None:
        body = serialize.dumps((key, kernel))
        partial = self.folder / f"{secrets.token_hex(8)}.tmp"
        try:
            partial.write_bytes(hashlib.sha256(body).digest() + body)
            partial.replace(self._path(key))
        except OSError as error:
            log.warning("a kernel cannot be cached, and will compile at the next start: %s", error)
            with contextlib.suppress(OSError):
                partial.unlink()

    def _path(self, key: Any) -> Path:
        digest = hashlib.sha256(repr((numba.__version__, sys.version, key)).encode()).hexdigest()
        return self.folder / f"{self._function}.{digest[:16]}.kernel"
