"""Distances and their gradients, straight from the definitions, in the widest float there is."""

import numpy as np


def _pairs(x, y):
    x, y = np.asarray(x, np.longdouble), np.asarray(y, np.longdouble)
    return x[..., :, None, :], y[..., None, :, :]


def _norm(vectors, p):
    size = abs(vectors)
    if p == 0:
        return np.sign(size).sum(-1)
    top = size.max(-1, initial=0)
    if p == np.inf:
        return top
    if p < 1:
        return (size**p).sum(-1) ** (1 / np.longdouble(p))
    unit = np.where(np.isfinite(top) & (top > 0), top, 1)
    return ((size / unit[..., None]) ** p).sum(-1) ** (1 / np.longdouble(p)) * unit


def _directions(vectors):
    length = _norm(vectors, 2)[..., None]
    length = np.where(length == 0, np.inf, length)
    return vectors / length, length


@np.errstate(all="ignore")
def cdist(x, y, p=2, metric="minkowski"):
    a, b = _pairs(x, y)
    if metric == "cosine":
        return 1 - (_directions(a)[0] * _directions(b)[0]).sum(-1)
    if metric == "neg_dot":
        return -(a * b).sum(-1)
    return ((a - b) ** 2).sum(-1) if metric == "sqeuclidean" else _norm(a - b, p)


def _summed_to(shape, gradient):
    gradient = gradient.sum(tuple(range(gradient.ndim - len(shape))))
    return gradient.sum(tuple(i for i, n in enumerate(shape) if n == 1), keepdims=True)


@np.errstate(all="ignore")
def cdist_grad(x, y, grad, p=2, metric="minkowski"):
    a, b = _pairs(x, y)
    weight, d = np.asarray(grad, np.longdouble)[..., None], a - b
    distance = cdist(x, y, p, metric)[..., None]
    if metric == "cosine":
        (u, u_length), (v, v_length) = _directions(a), _directions(b)
        by_x = weight * ((1 - distance) * u - v) / u_length
        by_y = weight * ((1 - distance) * v - u) / v_length
    elif metric == "neg_dot":
        by_x, by_y = -weight * b, -weight * a
    else:
        if metric == "sqeuclidean":
            by_x = 2 * weight * d
        elif p == 0:
            by_x = np.zeros_like(d)
        else:
            share = abs(d) == distance if p == np.inf else (abs(d) / distance) ** (p - 1)
            idle = (d == 0) if p <= 1 else (distance == 0)
            by_x = np.where(idle, 0, weight * np.sign(d) * share)
        by_y = -by_x
    return _summed_to(np.shape(x), by_x.sum(-2)), _summed_to(np.shape(y), by_y.sum(-3))
