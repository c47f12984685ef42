"""Codes as lists of (node, bit), and the ops along them, one step at a time in float64."""

import numpy as np

from tensorwire import ClassCode, CustomCode, Paths, SimpleCode
from tensorwire.huffman import huffman_paths

KINDS = ("simple", "custom", "by_class")


def walks(code):
    """Each sample's steps."""
    if isinstance(code, SimpleCode):
        leaves = [int(label) + code.num_classes for label in np.ravel(code.labels)]
        return [[((c >> j + 1) - 1, c >> j & 1) for j in range(c.bit_length() - 1)] for c in leaves]
    if isinstance(code, ClassCode):
        every = walks(CustomCode(*code.paths))
        return [every[label] for label in np.ravel(code.labels)]
    paths = []
    for nodes, bits in zip(np.asarray(code.path_table).tolist(), code.path_code, strict=True):
        length = next((j for j, node in enumerate(nodes) if node < 0), len(nodes))
        paths.append([(nodes[j], int(bits[j] != 0)) for j in range(length)])
    return paths


def steps(code):
    return [(i, j, *step) for i, path in enumerate(walks(code)) for j, step in enumerate(path)]


def width(code):
    if isinstance(code, SimpleCode):
        return (code.num_classes - 1).bit_length()
    return np.shape(code.paths[0] if isinstance(code, ClassCode) else code.path_table)[1]


def random_code(rng, kind, samples, nodes, custom_width=5):
    """Custom paths repeat nodes, may be empty, and have rubbish past their ends."""
    labels = rng.integers(0, nodes + 1, samples)
    if kind == "simple":
        return SimpleCode(labels, nodes + 1)
    if kind == "by_class":
        return ClassCode(labels[:, None], huffman_paths(rng.integers(1, 99, nodes + 1) ** 2))
    table = rng.integers(0, nodes, (samples, custom_width))
    ends = rng.integers(0, custom_width + 2, (samples, 1))
    table[np.arange(custom_width) > ends] = 10**12
    table[np.arange(custom_width) == ends] = -7
    return CustomCode(table, rng.choice([0, 0, 1, -1, 256], table.shape))


def along(code, tmat, vec, weight, x, scale):
    """The result of each of the dense ops, by the end of its name."""
    tmat, vec, weight, x = (np.array(array, np.float64) for array in (tmat, vec, weight, x))
    out = {name: tmat.copy() for name in ("add", "sub", "mul")}
    out |= {"add_grad": vec.copy(), "sum": np.zeros(len(x))}
    out |= {"mul_grad_weight": weight.copy(), "mul_grad_error": x.copy()}
    for i, j, node, bit in steps(code):
        out["add"][i, j] += vec.flat[node]
        out["add_grad"].flat[node] += tmat[i, j]
        out["sum"][i] += scale * tmat[i, j] if bit else 0
        out["sub"][i, j] -= bit
        out["mul"][i, j] += np.sum(weight[node] * x[i])
        out["mul_grad_weight"][node] += tmat[i, j] * x[i]
        out["mul_grad_error"][i] += tmat[i, j] * weight[node]
    return out


def sparse_sums(code, tmat, x):
    sums = {}
    for i, j, node, _ in steps(code):
        sums[node] = sums.get(node, 0) + np.float64(tmat[i, j]) * x[i].astype(np.float64)
    rows = sorted(sums)
    return rows, np.reshape([sums[row] for row in rows], (len(rows), x.shape[1]))


def hsigmoid(x, code, weight, bias=None, grad=None, clip=np.inf, padding=0.0):
    """The loss, dx, dweight and dbias."""
    x, weight = np.array(x, np.float64), np.array(weight, np.float64)
    bias = np.zeros(len(weight)) if bias is None else np.ravel(bias).astype(np.float64)
    loss = np.array([padding * (width(code) - len(path)) for path in walks(code)], np.float64)
    dx, dweight, dbias = np.zeros_like(x), np.zeros_like(weight), np.zeros_like(bias)
    for i, _, node, bit in steps(code):
        u = np.clip(np.sum(weight[node] * x[i]) + bias[node], -clip, clip)
        loss[i] += np.logaddexp(0, -u if bit else u)
        slope = -np.exp(-np.logaddexp(0, u)) if bit else np.exp(-np.logaddexp(0, -u))
        slope *= 1 if grad is None else grad[i]
        dx[i] += slope * weight[node]
        dweight[node] += slope * x[i]
        dbias[node] += slope
    return loss, dx, dweight, dbias


def likeliest(x, tree, weight, bias, k, dtype):
    """Scores every class, each from the root down."""
    logits = x.astype(np.float64) @ weight.astype(np.float64).T + (0 if bias is None else bias)
    costs = np.logaddexp(0, [logits.T, -logits.T])
    code = CustomCode(*tree) if isinstance(tree, Paths) else SimpleCode(range(tree), tree)
    scores = [-sum(costs[bit, node] for node, bit in reversed(path)) for path in walks(code)]
    scores = np.transpose(scores).astype(dtype)
    labels = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(scores, labels, axis=1), labels


def assert_close(actual, expected, dtype):
    """To a few roundings of the largest finite value. NaN and infinity must match exactly."""
    assert (actual.shape, actual.dtype) == (expected.shape, dtype)
    scale = np.max(np.abs(expected), where=np.isfinite(expected), initial=0)
    tolerance = 2e-6 if dtype == np.float32 else 1e-13
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
