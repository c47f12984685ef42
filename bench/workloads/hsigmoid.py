"""The hierarchical sigmoid and the bit-code ops, on the complete tree of 100,000 classes.

Paddle exposes only the loss. The other peers are the same sums in NumPy or PyTorch ops, and
work out the paths from the labels within the timed call, as ours do.
"""

import functools

import numpy as np

from bench.data import gaussian
from bench.workload import Data, Workload, absolute, normwise
from tensorwire import SimpleCode

SAMPLES, FEATURES, CLASSES, K = 8192, 128, 100_000, 10
WIDTH = (CLASSES - 1).bit_length()
STEPS = SAMPLES * WIDTH
SIZE = "8192 × 128, 100k classes"
# The columns of a matrix result that are checked.
COLUMNS = 4


def data(scale, samples=SAMPLES, logit_spread=1.0):
    samples *= scale
    return {
        "labels": np.random.default_rng(0).integers(CLASSES, size=samples),
        "x": gaussian(samples, FEATURES, seed=1),
        "weight": gaussian(CLASSES - 1, FEATURES, seed=2) * (logit_spread / FEATURES**0.5),
        "bias": gaussian(CLASSES - 1, seed=3) * (logit_spread / 10),
        "tmat": gaussian(samples, WIDTH, seed=4),
    }


def code(d):
    return SimpleCode(d.labels, CLASSES)


class InNumpy:
    """Each op in array code that NumPy and PyTorch share. In float64 it is the reference."""

    def __init__(self, d, xp=np):
        self.d, self.xp = d, xp
        self.shifts = xp.arange(WIDTH)

    def steps(self):
        """Nodes and bits, and which of them are on a path. Padding has node -1."""
        below = (self.d.labels[:, None] + CLASSES) >> self.shifts
        live = below > 1
        return (below >> 1) - 1, below & live, live

    def scatter(self, out, nodes, values):
        np.add.at(out, nodes.ravel(), values.reshape(-1, *out.shape[1:]))
        return out

    def sum_rows(self, nodes, factors):
        return (factors[:, None, :] @ self.d.weight[nodes])[:, 0]

    def dots(self, nodes):
        return (self.d.weight[nodes] @ self.d.x[:, :, None])[:, :, 0]

    def paths(self):
        return self.steps()[:2]

    def add(self):
        nodes, _, live = self.steps()
        return self.d.tmat + self.d.bias[nodes] * live

    def add_grad(self):
        nodes, _, live = self.steps()
        return self.scatter(self.d.bias + 0, nodes, self.d.tmat * live)

    def sum(self):
        return (self.d.tmat * (self.steps()[1] == 1)).sum(1)

    def sub(self):
        return self.xp.where(self.steps()[1] == 1, self.d.tmat - 1, self.d.tmat)

    def mul(self):
        nodes, _, live = self.steps()
        return self.d.tmat + self.dots(nodes) * live

    def mul_grad_error(self):
        nodes, _, live = self.steps()
        return self.d.x + self.sum_rows(nodes, self.d.tmat * live)

    def mul_grad_weight(self):
        nodes, _, live = self.steps()
        products = (self.d.tmat * live)[:, :, None] * self.d.x[:, None, :]
        return self.scatter(self.d.weight + 0, nodes, products)

    def mul_grad_weight_sparse(self):
        nodes, _, live = self.steps()
        rows, places = self.xp.unique(nodes[live], return_inverse=True)
        products = self.d.tmat[live][:, None] * self.d.x[self.xp.where(live)[0]]
        return rows, self.scatter(self.xp.zeros_like(self.d.weight[: len(rows)]), places, products)

    def forward(self):
        nodes, bits, live = self.steps()
        logits = self.dots(nodes) + self.d.bias[nodes]
        softplus = self.xp.logaddexp(logits, self.xp.zeros_like(logits))
        slopes = (self.xp.exp(logits - softplus) - bits) * live
        return ((softplus - bits * logits) * live).sum(1), nodes, slopes

    def loss(self):
        return self.forward()[0]

    def loss_grad(self):
        (loss, nodes, slopes), d = self.forward(), self.d
        products = slopes[:, :, None] * d.x[:, None, :]
        dweight = self.scatter(self.xp.zeros_like(d.weight), nodes, products)
        dbias = self.scatter(self.xp.zeros_like(d.bias), nodes, slopes)
        return loss, self.sum_rows(nodes, slopes), dweight, dbias

    def class_scores(self, x, log_sigmoid):
        """Every class's log-probability, a level of the tree at a time."""
        logits = x @ self.d.weight.T + self.d.bias
        right = log_sigmoid(logits)
        scores = self.xp.concatenate([self.xp.zeros_like(logits[:, :1]), logits, logits], axis=1)
        for level in range(WIDTH):
            first, last = 2**level - 1, min(2 ** (level + 1) - 1, CLASSES - 1)
            taken = scores[:, first:last] + right[:, first:last]
            scores[:, 2 * first + 2 : 2 * last + 1 : 2] = taken
            scores[:, 2 * first + 1 : 2 * last + 1 : 2] = taken - logits[:, first:last]
        return scores[:, CLASSES - 1 :]

    def topk(self):
        scores = self.class_scores(self.d.x[:8], lambda u: -np.logaddexp(0, -u))
        labels = np.argsort(-scores, axis=1, kind="stable")[:, :K]
        return np.take_along_axis(scores, labels, axis=1), labels


class InTorch(InNumpy):
    def __init__(self, d):
        import torch

        tensors = {name: torch.from_numpy(array) for name, array in vars(d).items()}
        super().__init__(Data(**tensors), torch)

    def scatter(self, out, nodes, values):
        return out.index_add_(0, nodes.ravel().clamp(min=0), values.reshape(-1, *out.shape[1:]))

    def sum_rows(self, nodes, factors):
        bag = self.xp.nn.functional.embedding_bag
        return bag(nodes.clamp(min=0), self.d.weight, per_sample_weights=factors, mode="sum")

    def dots(self, nodes):
        rows = self.xp.nn.functional.embedding(nodes.clamp(min=0), self.d.weight)
        return (self.d.x[:, None, :] @ rows.mT)[:, 0]

    def topk(self):
        log_sigmoid = self.xp.nn.functional.logsigmoid
        # A block's scores stay in the CPU's cache.
        blocks = self.d.x.split(32)
        found = [self.class_scores(x, log_sigmoid).topk(K) for x in blocks]
        return tuple(self.xp.cat(parts) for parts in zip(*found, strict=True))


def paddle_loss(d, gradients=False):
    import paddle

    x, weight, bias = (
        paddle.to_tensor(array, stop_gradient=not gradients)
        for array in (d.x, d.weight, d.bias[:, None])
    )
    labels = paddle.to_tensor(d.labels[:, None])
    padding = np.log(2) * (~InNumpy(d).steps()[2]).sum(1)

    def call():
        loss = paddle.nn.functional.hsigmoid_loss(x, labels, CLASSES, weight, bias)
        return (loss, *paddle.grad([loss], [x, weight, bias])) if gradients else (loss,)

    def convert(result):
        loss, *rest = (np.squeeze(tensor.numpy()) for tensor in result)
        return (loss - padding, *rest)

    return call, convert


def narrow(result, d=None):
    """Every row, and a few columns, of each array."""
    arrays = result if isinstance(result, tuple) else (result,)
    return tuple(
        array[:, :COLUMNS] if array.shape[1:] == (FEATURES,) else array for array in arrays
    )


def exact(method, d):
    wide = {name: a.astype(np.float64) if a.dtype.kind == "f" else a for name, a in vars(d).items()}
    if method.startswith("mul_grad"):  # These treat each feature alone.
        wide |= {name: wide[name][:, :COLUMNS] for name in ("x", "weight")}
    return narrow(getattr(InNumpy(Data(**wide)), method)())


def row(name, method, ours, *, numpy=False, **fields):
    peers = {"PyTorch": lambda d: getattr(InTorch(d), method), **fields.pop("peers", {})}
    if numpy:
        peers["NumPy"] = lambda d: getattr(InNumpy(d), method)
    defaults = {"data": data, "target": 1, "sample": narrow, "error": normwise, "tolerance": 1e-5}
    return Workload(
        name=name,
        section="Hierarchical sigmoid",
        ours=ours,
        peers=peers,
        reference=functools.partial(exact, method),
        **defaults | fields,
    )


def loss_grad(ops, d):
    result = ops.hsigmoid_loss_grad(d.x, code(d), d.weight, d.bias)
    return result.loss, result.dx, result.dweight, result.dbias


def topk_row(samples, logit_spread):
    return row(
        f"hsigmoid_topk, {samples} × 128, 100k classes, k = {K}, logits of spread {logit_spread}",
        "topk",
        lambda ops, d: ops.hsigmoid_topk(d.x, CLASSES, d.weight, d.bias, K),
        data=functools.partial(data, samples=samples, logit_spread=logit_spread),
        sample=lambda result, d: (result[0][:8], result[1][:8]),
        # So small a share of the labels' range that one wrong label fails.
        tolerance=1e-6,
    )


def bit_code_row(op, *operands, **fields):
    def ours(ops, d):
        return getattr(ops, f"bit_code_{op}")(
            code(d), d.tmat, *(vars(d)[name] for name in operands)
        )

    return row(f"bit_code_{op}, {SIZE}", op, ours, **fields)


X_BYTES, WEIGHT_BYTES, TMAT_BYTES = 4 * SAMPLES * FEATURES, 4 * CLASSES * FEATURES, 4 * STEPS
# About 30,000 nodes lie on the samples' paths.
TOUCHED_BYTES = 4 * 30_000 * FEATURES
PASS = 2 * STEPS * FEATURES

WORKLOADS = [
    row(
        f"hsigmoid loss and gradient, {SIZE}",
        "loss_grad",
        loss_grad,
        peers={"Paddle": functools.partial(paddle_loss, gradients=True)},
        target=4,
        stored=("weight", "bias"),
        reads=X_BYTES + TOUCHED_BYTES,
        writes=X_BYTES + WEIGHT_BYTES,
        flops=3 * PASS,
        grows=True,
        chart=True,
    ),
    row(
        f"hsigmoid_loss, {SIZE}",
        "loss",
        lambda ops, d: ops.hsigmoid_loss(d.x, code(d), d.weight, d.bias),
        peers={"Paddle": paddle_loss},
        stored=("weight", "bias"),
        reads=X_BYTES + TOUCHED_BYTES,
        flops=PASS,
    ),
    # The smaller the logits, the more alike the classes' chances, and the less can be pruned.
    topk_row(128, 1),
    topk_row(128, 0.1),
    row(
        "bit_code_paths, 8192 labels, 100k classes",
        "paths",
        lambda ops, d: ops.bit_code_paths(d.labels, CLASSES),
        numpy=True,
        error=absolute,
        tolerance=0,
        writes=16 * STEPS,
    ),
    bit_code_row("add", "bias", numpy=True, reads=TMAT_BYTES, writes=TMAT_BYTES),
    bit_code_row("add_grad", "bias", numpy=True, reads=TMAT_BYTES, writes=4 * CLASSES),
    bit_code_row("sum", numpy=True, reads=TMAT_BYTES),
    bit_code_row("sub", numpy=True, reads=TMAT_BYTES, writes=TMAT_BYTES),
    bit_code_row("mul", "weight", "x", numpy=True, reads=X_BYTES + TOUCHED_BYTES, flops=PASS),
    bit_code_row(
        "mul_grad_error", "weight", "x", reads=X_BYTES + TOUCHED_BYTES, writes=X_BYTES, flops=PASS
    ),
    bit_code_row(
        "mul_grad_weight", "weight", "x", reads=X_BYTES + WEIGHT_BYTES, writes=WEIGHT_BYTES
    ),
    bit_code_row("mul_grad_weight_sparse", "x", reads=X_BYTES, writes=TOUCHED_BYTES, flops=PASS),
]
