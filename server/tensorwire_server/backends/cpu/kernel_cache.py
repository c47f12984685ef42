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
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize

log = logging.getLogger(__name__)

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class KernelCache(caching.FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file = _Files(Path(self.cache_path), self._impl.filename_base)


class _Files:
    """One function's kernels. A key is a signature, a CPU and a hash of the function's code."""

    def __init__(self, folder: Path, function: str) -> None:
        self._folder = folder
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
        partial = self._folder / f"{secrets.token_hex(8)}.tmp"
        try:
            partial.write_bytes(hashlib.sha256(body).digest() + body)
            partial.replace(self._path(key))
        except OSError as error:
            log.warning("a kernel cannot be cached, and will compile at the next start: %s", error)
            with contextlib.suppress(OSError):
                partial.unlink()

    def _path(self, key: Any) -> Path:
        digest = hashlib.sha256(repr((numba.__version__, key)).encode()).hexdigest()
        return self._folder / f"{self._function}.{digest[:16]}.kernel"
