"""Ops as differentiable PyTorch functions. Each takes a client first.

Any argument that is not a PyTorch tensor, such as the name of a stored one, is a constant.
Results are on the device of the first tensor. On an embedded client's own GPU nothing is copied,
and otherwise tensors go through the host. ``torch.func.grad``, ``jacrev`` and ``vmap`` work.
Asking for a second or a forward-mode derivative raises ``NotImplementedError``.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from tensorwire.arguments import TensorLike, as_array
from tensorwire.autograd import Backward, apply, as_tensor, is_stored
from tensorwire.client import Client
from tensorwire.codes import ClassCode, Code, CustomCode, Paths, SimpleCode, code_fields
from tensorwire.errors import InvalidArgumentError
from tensorwire.options import Metric, Wrt
from tensorwire.results import Array

__all__ = ["cdist", "cos_sim", "cross", "hsigmoid_loss", "knn"]

Argument: TypeAlias = torch.Tensor | TensorLike


def cos_sim(
    client: Client, x: Argument, y: Argument, *, min_squared_norm: float = 0.0
) -> torch.Tensor:
    """The ``similarity`` of `Client.cos_sim`."""
    _check_client("cos_sim", client)

    def forward(ops: Any, x: Any, y: Any) -> list[Any]:
        return [ops.cos_sim(x, y, min_squared_norm=min_squared_norm).similarity]

    backward = _of_two("cos_sim_grad", min_squared_norm=min_squared_norm)
    return apply("cos_sim", client, forward, backward, x, y)[0]


def cdist(
    client: Client,
    x: Argument,
    y: Argument,
    *,
    p: float | None = None,
    metric: Metric = "minkowski",
    compute_mode: int | None = None,
) -> torch.Tensor:
    """`Client.cdist`."""
    _check_client("cdist", client)

    def forward(ops: Any, x: Any, y: Any) -> list[Any]:
        return [ops.cdist(x, y, p=p, metric=metric, compute_mode=compute_mode)]

    return apply("cdist", client, forward, _of_two("cdist_grad", p=p, metric=metric), x, y)[0]


def knn(
    client: Client,
    queries: Argument | None,
    corpus: Argument,
    k: int,
    *,
    p: float | None = None,
    metric: Metric = "minkowski",
    lengths: Argument | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The distances and indices of `Client.knn`. Only those pairs of rows get a gradient."""
    _check_client("knn", client)

    def forward(ops: Any, queries: Any, corpus: Any, lengths: Any) -> Any:
        return ops.knn(queries, corpus, k, p=p, metric=metric, lengths=lengths)

    def backward(run: Any, arguments: Any, grad: torch.Tensor, needed: Sequence[bool]) -> list[Any]:
        queries, corpus, _, indices = arguments
        rows = corpus if queries is None else queries, corpus
        wrt = None if queries is None else _wrt(needed)
        dx, dy = _neighbor_gradients(client, run, rows, indices, grad, p=p, metric=metric, wrt=wrt)
        return [None, dx + dy] if queries is None else [dx, dy]

    if torch.is_tensor(lengths):
        lengths = lengths.detach()
    distances, indices = apply("knn", client, forward, backward, queries, corpus, lengths)
    return distances, indices


def cross(client: Client, x: Argument, y: Argument, *, axis: int | None = None) -> torch.Tensor:
    """`Client.cross`."""
    _check_client("cross", client)

    def forward(ops: Any, x: Any, y: Any) -> list[Any]:
        return [ops.cross(x, y, axis=axis)]

    return apply("cross", client, forward, _of_two("cross_grad", axis=axis), x, y)[0]


def hsigmoid_loss(
    client: Client,
    x: Argument,
    code: Code,
    weight: Argument,
    bias: Argument | None = None,
    *,
    sparse: bool = False,
) -> torch.Tensor:
    """`Client.hsigmoid_loss`.

    With ``sparse``, only the rows of ``weight`` and ``bias`` that lie on the samples' paths are
    sent, and their gradients are sparse.
    """
    _check_client("hsigmoid_loss", client)
    code_fields("hsigmoid_loss", code)  # It refuses what is no code.
    if sparse and not all(each is None or is_stored(each) for each in (weight, bias)):
        code, weight, bias = _on_paths_only(client, code, weight, bias)
    code_tensors, make_code = _taken_apart(code)

    def forward(ops: Any, x: Any, weight: Any, bias: Any, *tensors: Any) -> list[Any]:
        return [ops.hsigmoid_loss(x, make_code(*tensors), weight, bias)]

    def backward(run: Any, arguments: Any, grad: torch.Tensor, needed: Sequence[bool]) -> Any:
        x, weight, bias, *tensors = arguments

        def record(steps: Any) -> list[Any]:
            # Constant weights may be huge, and their sparse gradient is the cheaper to leave.
            grads = steps.hsigmoid_loss_grad(
                x, make_code(*tensors), weight, bias, grad=grad, sparse=not any(needed[1:])
            )
            return list(itertools.compress((grads.dx, grads.dweight, grads.dbias), needed))

        found = iter(run(record))
        return [next(found) if wanted else None for wanted in needed]

    return apply("hsigmoid_loss", client, forward, backward, x, weight, bias, *code_tensors)[0]


def _taken_apart(code: Code) -> tuple[list[Any], Callable[..., Code]]:
    """A code's tensors, which autograd must see as arguments, and how to make it from them."""
    if isinstance(code, SimpleCode):
        return [code.labels], lambda labels: SimpleCode(labels, code.num_classes)
    if isinstance(code, CustomCode):
        return [code.path_table, code.path_code], CustomCode
    return [code.labels, *code.paths], lambda labels, *tables: ClassCode(labels, Paths(*tables))


def _on_paths_only(client: Client, code: Code, weight: Any, bias: Any) -> tuple[Code, Any, Any]:
    """The same loss with only the nodes that ``code`` uses, numbered anew.

    Arguments that do not go together come back as they are, for the server to name the cause.
    """
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError("hsigmoid_loss: sparse=True does not work under torch.func")
    whole, shape = (code, weight, bias), _shape(client, weight)
    if len(shape) != 2 or (paths := _paths_of_samples(client, code)) is None:
        return whole
    nodes, (table, bits) = shape[0], paths
    bias_shape = (nodes,) if bias is None else _shape(client, bias)
    if bias_shape not in [(nodes,), (nodes, 1), (1, nodes)]:
        return whole
    on_path = np.logical_and.accumulate(table >= 0, axis=1)
    used, places = np.unique(table[on_path], return_inverse=True)
    last = code.num_classes - 2 if isinstance(code, SimpleCode) else int(used.max(initial=0))
    if last >= nodes:
        return whole
    renumbered, used = np.full(table.shape, -1, np.int64), used.astype(np.int64)
    renumbered[on_path] = places
    if bias is not None:
        bias = _take(client, bias, used, axis=bias_shape.index(nodes))
    return CustomCode(renumbered, bits), _take(client, weight, used), bias


def _paths_of_samples(client: Client, code: Code) -> Paths[Array] | None:
    """A row of nodes and of bits for each sample, or None if ``code`` is not valid."""

    def values(tensor: Any) -> Array:
        return client.get(tensor) if is_stored(tensor) else _array(tensor)

    if isinstance(code, SimpleCode):
        labels = code.labels if is_stored(code.labels) else _array(code.labels)
        return client.bit_code_paths(labels, code.num_classes)
    if isinstance(code, CustomCode):
        table, bits = values(code.path_table), values(code.path_code)
    else:
        labels, (shape, bits_shape) = values(code.labels), (_shape(client, t) for t in code.paths)
        if labels.dtype.kind not in "iu" or labels.shape not in [(labels.size,), (labels.size, 1)]:
            return None
        if not shape or shape != bits_shape or ((labels < 0) | (labels >= shape[0])).any():
            return None
        rows = labels.ravel().astype(np.int64)
        table, bits = (_array(_take(client, each, rows)) for each in code.paths)
    valid = table.ndim == 2 and table.shape == bits.shape and table.dtype.kind in "iu"
    return Paths(table, bits) if valid else None


def _take(client: Client, tensor: Any, indices: Array, axis: int = 0) -> Any:
    """Slices of any argument, taken where it lies. A PyTorch tensor gets a sparse gradient."""
    if is_stored(tensor):
        return client.take(tensor, indices, axis=axis)
    if not torch.is_tensor(tensor):
        return _array(tensor).take(indices, axis)
    places = torch.as_tensor(indices, device=tensor.device)
    if not tensor.requires_grad:
        return tensor.index_select(axis, places)
    if tensor.ndim == 2 and axis == 0:
        return torch.nn.functional.embedding(places, tensor, sparse=True)
    return tensor.gather(axis, places[None] if axis else places, sparse_grad=True)


def _check_client(op: str, client: object) -> None:
    if not isinstance(client, Client):
        raise InvalidArgumentError(
            f"{op}: the first argument must be a tensorwire.Client, which autograd can wait for, "
            f"got {type(client).__name__}"
        )


def _of_two(gradient_op: str, **options: Any) -> Backward:
    def backward(run: Any, arguments: Any, grad: torch.Tensor, needed: Sequence[bool]) -> Any:
        def record(steps: Any) -> list[Any]:
            return [getattr(steps, gradient_op)(*arguments, grad, wrt=_wrt(needed), **options)]

        return run(record)[0]

    return backward


def _neighbor_gradients(
    client: Client,
    run: Callable[..., Any],
    queries_and_corpus: tuple[Any, Any],
    indices: torch.Tensor,
    grad: torch.Tensor,
    **options: Any,
) -> list[Any]:
    """Gathers each query and neighbour as a pair, and sums the pairs' gradients by row."""
    shapes = [_shape(client, each) for each in queries_and_corpus]
    *batch, rows, features = shapes[1]
    # Padding is no pair. Nor is one that the loss leaves out, since its query may be all NaN.
    pairs = ((indices < rows) & (grad != 0)).ravel().nonzero()[:, 0]
    query_rows, corpus_rows = pairs // indices.shape[-1], indices.take(pairs)
    if batch:
        corpus_rows += query_rows // indices.shape[1] * rows

    picks = query_rows, corpus_rows

    def record(steps: Any) -> list[Any]:
        x, y = (
            steps.take(
                tensor
                if len(shape) == 2
                else steps.reshape(tensor, (math.prod(shape[:-1]), features)),
                picked[:, None],
            )
            for tensor, shape, picked in zip(queries_and_corpus, shapes, picks, strict=True)
        )
        return [steps.cdist_grad(x, y, grad.take(pairs)[:, None, None], **options)]

    (grads,) = run(record)

    def summed(terms: Array, shape: tuple[int, ...], picked: torch.Tensor) -> torch.Tensor:
        wide = as_tensor(terms)[:, 0].double()
        total = wide.new_zeros(math.prod(shape[:-1]), features)
        return total.index_add_(0, picked.to(wide.device), wide).view(shape)

    return [
        None if terms is None else summed(terms, shape, picked)
        for terms, shape, picked in zip(grads, shapes, picks, strict=True)
    ]


def _shape(client: Client, tensor: Any) -> tuple[int, ...]:
    if torch.is_tensor(tensor):
        return tuple(tensor.shape)
    return client.stat(tensor).shape if is_stored(tensor) else _array(tensor).shape


def _array(tensor: Any) -> Array:
    return as_array("tensorwire.torch", "an argument", tensor)


def _wrt(needed: Sequence[bool]) -> Wrt | None:
    """Asks only for those of the first two gradients that autograd needs."""
    return None if needed[0] and needed[1] else "x" if needed[0] else "y"
