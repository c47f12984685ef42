"""Checksums from zlib-ng, since zlib's own would take as long as reading the file.

It is imported on first use, so that an engine with no data folder needs only NumPy.
"""

import functools
from typing import Any


@functools.cache
def _zlib_ng() -> Any:
    from zlib_ng import zlib_ng

    return zlib_ng


def crc32(data: Any, value: int = 0) -> int:
    return int(_zlib_ng().crc32(data, value))


def adler32(data: Any, value: int = 1) -> int:
    return int(_zlib_ng().adler32(data, value))
