"""The values of a ``json`` field as text. Either way, a ValueError's text is the rule that failed.

A whole value may also be NaN or an infinity, for a float field to take.
"""

import datetime
import decimal
import json
import math
import re
import sys
import uuid
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

from tensorwire.collection.limits import MAX_JSON_DEPTH, MAX_VALUE_BYTES

# The classes that are kept as the string that they print as.
AS_STRINGS = (uuid.UUID, PurePath)
_TOO_DEEP = f"JSON that is nested at most {MAX_JSON_DEPTH} deep"
_FINITE = "JSON, which has no NaN or infinity"
_UNICODE = "valid Unicode"
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_AS_THEY_ARE = frozenset({type(None), bool, int, str})
_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"))
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')


def is_null(kind: type) -> bool:
    pandas = sys.modules.get("pandas")  # Another thread may be halfway through importing it.
    nulls = None, np.ma.masked, getattr(pandas, "NA", None), getattr(pandas, "NaT", None)
    return kind in map(type, nulls)


def as_float(value: decimal.Decimal) -> float:
    if value.is_finite() and decimal.Decimal(repr(float(value))) != value:
        raise ValueError("a decimal that prints the same as a float")
    return math.nan if value.is_nan() else float(value)


def with_string_keys(value: Mapping[Any, Any]) -> Mapping[str, Any]:
    """With a key that is a number, a boolean or None as its JSON, as Python's `json` does."""
    if all(isinstance(key, str) for key in value):
        return value
    keys = [key if key is None else _scalar(key) for key in value]
    if len(texts := dict.fromkeys(k if isinstance(k, str) else json.dumps(k) for k in keys)) < len(
        keys
    ):
        raise ValueError("JSON, in which two keys are the same if they are as strings")
    return dict(zip(texts, value.values(), strict=True))


def dumps(value: Any, any_keys: bool = False) -> bytes:
    """Within it, a time becomes ISO 8601 text."""
    if isinstance(value, float):
        return _ENCODER.encode(value).encode()
    plain = _Walk(any_keys).plain(value, 1)
    try:
        return _ENCODER.encode(plain).encode()
    except UnicodeError:
        raise ValueError(_UNICODE) from None
    except ValueError:
        raise ValueError(f"a number of at most {sys.get_int_max_str_digits():,} digits") from None


class _Walk:
    """`json` alone would turn the key 1 into "1", and follow shared parts without end."""

    def __init__(self, any_keys: bool) -> None:
        self._any_keys, self._least_bytes = any_keys, 0

    def plain(self, value: Any, depth: int) -> Any:
        self._least_bytes += 1 + (len(value) if type(value) is str else 0)
        if self._least_bytes > MAX_VALUE_BYTES:
            raise ValueError(f"at most {MAX_VALUE_BYTES:,} bytes as JSON")
        if type(value) in _AS_THEY_ARE:
            return value
        if isinstance(value, np.ndarray) and value is not np.ma.masked:
            value = list(value) if value.ndim else value[()]
        if not isinstance(value, dict | list | tuple | Mapping):
            return _scalar(value)
        if depth > MAX_JSON_DEPTH:
            raise ValueError(_TOO_DEEP)
        if isinstance(value, list | tuple):
            return [self.plain(item, depth + 1) for item in value]
        if self._any_keys:
            value = with_string_keys(value)
        elif not all(isinstance(key, str) for key in value):
            raise ValueError("JSON, whose keys are strings")
        return {self.plain(key, 0): self.plain(item, depth + 1) for key, item in value.items()}


def _scalar(value: Any) -> Any:
    if isinstance(value, decimal.Decimal):
        value = as_float(value)
    elif isinstance(value, np.float32 | np.float16):
        value = float(str(value))
    if isinstance(value, float):
        return _finite(value)
    if isinstance(value, int | str):
        return value
    if is_null(type(value)):
        return None
    if isinstance(value, AS_STRINGS):
        return str(value)
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, np.datetime64):
        return None if np.isnat(value) else str(value)
    if isinstance(value, np.generic) and value.dtype.kind in "biu":
        return value.item()
    raise ValueError(f"JSON, which has no {type(value).__name__}")


class _NotFiniteError(ValueError):
    pass


def _finite(given: str | float) -> float:
    if not math.isfinite(number := float(given)):
        raise _NotFiniteError(_FINITE)
    return number


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)


def loads(text: str) -> Any:
    """Refuses what `dumps` would, since any client may have written it."""
    if text in _NOT_FINITE:
        return float(text)
    try:
        value = _DECODER.decode(text)
        if "\\u" in text:  # Only an escape can be a lone surrogate.
            _ENCODER.encode(value).encode()
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except UnicodeError:
        raise ValueError(_UNICODE) from None
    except _NotFiniteError:
        raise
    except ValueError:
        raise ValueError("valid JSON") from None
    if text.count("[") + text.count("{") > MAX_JSON_DEPTH and _depth(text) > MAX_JSON_DEPTH:
        raise ValueError(_TOO_DEEP)
    return value


def _depth(text: str) -> int:
    codes = np.frombuffer(_STRING.sub("", text).encode(), np.uint8)
    steps = np.isin(codes, list(b"[{")).astype(np.int32) - np.isin(codes, list(b"]}"))
    return int(steps.cumsum(dtype=np.int32).max(initial=0))
