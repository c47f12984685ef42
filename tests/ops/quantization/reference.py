"""The quantiser's rules, step by step, in float64 rounded to float32 after each."""

import numpy as np

TOP = {"int16": 32767, "int8": 127}


def rounded(values):
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(np.float32).astype(float)


def along(limits, x, axis):
    shape = [1] * np.ndim(x)
    if axis is not None:
        shape[axis] = -1
    return rounded(limits).reshape(shape)


def max_abs(x, axis=None):
    others = tuple(a for a in range(np.ndim(x)) if axis is None or a != axis % np.ndim(x))
    return np.asarray(np.fmax.reduce(np.abs(rounded(x)), others, initial=0), np.float32)


def cleaned(values):
    values = np.where(np.isnan(values), np.where(np.signbit(values), -np.inf, np.inf), values)
    return np.where(np.abs(values) < 2.0**-126, 0.0, values)


@np.errstate(all="ignore")
def quantize(x, dtype, limits, axis=None):
    top, values = TOP[dtype], cleaned(rounded(x))
    scale = rounded(top / cleaned(along(limits, x, axis)))
    scaled = rounded(values * scale)
    codes = np.where(np.isnan(scaled), top, np.round(np.clip(scaled, -top, top)))
    return np.where(np.isinf(scale), np.where(values < 0, -top, top), codes).astype(dtype)


@np.errstate(all="ignore")
def dequantize(codes, limits, axis=None):
    step = rounded(along(limits, codes, axis) / TOP[codes.dtype.name])
    return np.asarray(codes * step).astype(np.float32)
