"""Ops as differentiable PyTorch functions. Each takes a client first.

Any argument that is not a PyTorch tensor, such as the name of a stored one, is a constant.
Results are on the device of the first tensor. Asking for a second derivative raises
``NotImplementedError``.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import torch

from tensorwire.arguments import TensorLike, as_array
from tensorwire.client import Client
from tensorwire.codes import Code
from tensorwire.errors import InvalidArgumentError
from tensorwire.options import Metric, Wrt
from tensorwire.results import Array, Grads, StoredTensor

__all__ = ["cdist", "cos_sim", "cross", "hsigmoid_loss", "knn"]

Argument: TypeAlias = torch.Tensor | TensorLike
# From the arguments, the result's gradient and which arguments need one, to each one's gradient.
_Backward: TypeAlias = Callable[[Sequence[Any], torch.Tensor, Sequence[bool]], Sequence[Any]]


def cos_sim(
    client: Client, x: Argument, y: Argument, *, min_squared_norm: float = 0.0
) -> torch.Tensor:
    """The ``similarity`` of `Client.cos_sim`."""
    _check_client("cos_sim", client)

    def forward(x: Any, y: Any) -> Array:
        return client.cos_sim(x, y, min_squared_norm=min_squared_norm).similarity

    return _apply(forward, _of_two(client.cos_sim_grad, min_squared_norm=min_squared_norm), x, y)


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
    forward = functools.partial(client.cdist, p=p, metric=metric, compute_mode=compute_mode)
    return _apply(forward, _of_two(client.cdist_grad, p=p, metric=metric), x, y)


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
    found: list[torch.Tensor] = []

    def forward(queries: Any, corpus: Any) -> Array:
        (counts,) = _on_host([lengths])
        distances, indices = client.knn(queries, corpus, k, p=p, metric=metric, lengths=counts)
        found.append(torch.from_numpy(indices))
        return distances

    def backward(arguments: Sequence[Any], grad: torch.Tensor, needed: Sequence[bool]) -> list[Any]:
        queries, corpus = arguments
        if queries is not None:
            return _neighbor_gradients(client, queries, corpus, found[0], grad, needed, p, metric)
        dx, dy = _neighbor_gradients(
            client, corpus, corpus, found[0], grad, (True, True), p, metric
        )
        return [None, dx + dy]

    distances = _apply(forward, backward, queries, corpus)
    return distances, found[0].to(distances.device, copy=True)


def cross(client: Client, x: Argument, y: Argument, *, axis: int | None = None) -> torch.Tensor:
    """`Client.cross`."""
    _check_client("cross", client)
    forward = functools.partial(client.cross, axis=axis)
    return _apply(forward, _of_two(client.cross_grad, axis=axis), x, y)


def hsigmoid_loss(
    client: Client,
    x: Argument,
    code: Code,
    weight: Argument,
    bias: Argument | None = None,
    *,
    sparse: bool = False,
) -> torch.Tensor:
    """`Client.hsigmoid_loss`. With ``sparse``, ``weight`` and ``bias`` get sparse gradients."""
    _check_client("hsigmoid_loss", client)

    def forward(x: Any, weight: Any, bias: Any) -> Array:
        return client.hsigmoid_loss(x, code, weight, bias)

    def backward(arguments: Sequence[Any], grad: torch.Tensor, needed: Sequence[bool]) -> list[Any]:
        x, weight, bias = arguments
        # Constant weights may be huge, and their sparse gradient is cheap to throw away.
        as_rows = sparse or not any(needed[1:])
        grads = client.hsigmoid_loss_grad(x, code, weight, bias, grad=grad, sparse=as_rows)

        def spread(values: Any, like: Any) -> Any:
            if grads.rows is None:
                return values
            if values.shape != (len(grads.rows), *like.shape[1:]):  # A bias of shape (1, nodes).
                places = torch.from_numpy(grads.rows)
                indices, values = torch.stack([torch.zeros_like(places), places]), values[0]
            else:
                indices = torch.from_numpy(grads.rows)[None]
            return torch.sparse_coo_tensor(indices, values, like.shape, check_invariants=True)

        dweight = spread(grads.dweight, weight) if needed[1] else None
        return [grads.dx, dweight, spread(grads.dbias, bias) if needed[2] else None]

    return _apply(forward, backward, x, weight, bias)


def _check_client(op: str, client: object) -> None:
    if not isinstance(client, Client):
        raise InvalidArgumentError(
            f"{op}: the first argument must be a tensorwire.Client, which autograd can wait for, "
            f"got {type(client).__name__}"
        )


def _of_two(gradients: Callable[..., Grads], **options: Any) -> _Backward:
    def backward(arguments: Sequence[Any], grad: torch.Tensor, needed: Sequence[bool]) -> Grads:
        return gradients(*arguments, grad, wrt=_wrt(needed), **options)

    return backward


def _neighbor_gradients(
    client: Client,
    queries: TensorLike,
    corpus: TensorLike,
    indices: torch.Tensor,
    grad: torch.Tensor,
    needed: Sequence[bool],
    p: float | None,
    metric: Metric,
) -> list[Any]:
    """Gathers each query and neighbour as a pair, and sums the pairs' gradients by row."""
    shapes = _shape(client, queries), _shape(client, corpus)
    *batch, rows, features = shapes[1]
    # Padding is no pair. Nor is one that the loss leaves out, since its query may be all NaN.
    pairs = ((indices < rows) & (grad != 0)).ravel().nonzero()[:, 0]
    query_rows, corpus_rows = pairs // indices.shape[-1], indices.take(pairs)
    if batch:
        corpus_rows += query_rows // indices.shape[1] * rows

    steps, picks = client.pipeline(), (query_rows, corpus_rows)
    x, y = (
        steps.take(
            tensor if len(shape) == 2 else steps.reshape(tensor, (math.prod(shape[:-1]), features)),
            picked[:, None],
        )
        for tensor, shape, picked in zip((queries, corpus), shapes, picks, strict=True)
    )
    weights = grad.take(pairs)[:, None, None]
    grads = steps.run(steps.cdist_grad(x, y, weights, p=p, metric=metric, wrt=_wrt(needed)))

    def summed(terms: Array, shape: tuple[int, ...], picked: torch.Tensor) -> torch.Tensor:
        total = torch.zeros(math.prod(shape[:-1]), features, dtype=torch.float64)
        return total.index_add_(0, picked, torch.from_numpy(terms)[:, 0].double()).view(shape)

    return [
        None if terms is None else summed(terms, shape, picked)
        for terms, shape, picked in zip(grads, shapes, picks, strict=True)
    ]


def _shape(client: Client, tensor: TensorLike) -> tuple[int, ...]:
    if isinstance(tensor, str | StoredTensor):
        return client.stat(tensor).shape
    return as_array("knn", "a tensor", tensor).shape


def _wrt(needed: Sequence[bool]) -> Wrt | None:
    """Asks only for the gradients that autograd needs."""
    return None if all(needed) else "x" if needed[0] else "y"


def _apply(forward: Callable[..., Array], backward: _Backward, *arguments: Any) -> torch.Tensor:
    result: torch.Tensor = _Remote.apply(forward, backward, *arguments)  # type: ignore[no-untyped-call]
    return result


def _on_host(arguments: Sequence[Any]) -> list[Any]:
    return [each.cpu() if torch.is_tensor(each) else each for each in arguments]


class _Remote(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Any, backward: _Backward, *arguments: Any) -> torch.Tensor:
        tensors = [each if torch.is_tensor(each) else None for each in arguments]
        ctx.save_for_backward(*tensors)
        ctx.constants = [None if torch.is_tensor(each) else each for each in arguments]
        ctx.gradients = backward
        device = next((tensor.device for tensor in tensors if tensor is not None), None)
        return torch.as_tensor(forward(*_on_host(arguments)), device=device)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
        arguments = [constant if tensor is None else tensor for tensor, constant in pairs]
        gradients = _Gradients.apply(ctx.gradients, ctx.needs_input_grad[2:], grad, *arguments)  # type: ignore[no-untyped-call]
        return (None, None, *gradients)


class _Gradients(torch.autograd.Function):
    """The backward pass as a node of the graph, so that differentiating it raises.

    PyTorch's ``once_differentiable`` overlooks that gradients depend on the op's arguments, and so
    lets second derivatives be zero.
    """

    @staticmethod
    def forward(
        ctx: Any, backward: _Backward, needed: Sequence[bool], grad: torch.Tensor, *arguments: Any
    ) -> tuple[torch.Tensor | None, ...]:
        gradients = backward(_on_host(arguments), grad.cpu(), needed)
        return tuple(
            torch.as_tensor(gradient).to(argument) if wanted else None
            for gradient, argument, wanted in zip(gradients, arguments, needed, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> NoReturn:
        raise NotImplementedError("the functions of tensorwire.torch have no second derivatives")
