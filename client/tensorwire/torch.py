"""Ops as differentiable PyTorch functions. Each takes a client first.

Any argument that is not a PyTorch tensor, such as the name of a stored one, is a constant.
Results are on the device of the first tensor. Asking for a second derivative raises
``NotImplementedError``.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import torch

from tensorwire.arguments import TensorLike
from tensorwire.client import Client
from tensorwire.codes import Code
from tensorwire.errors import InvalidArgumentError
from tensorwire.options import Metric
from tensorwire.results import Array, Grads

__all__ = ["cdist", "cos_sim", "cross", "hsigmoid_loss"]

Argument: TypeAlias = torch.Tensor | TensorLike
# From the arguments, the result's gradient and which arguments need one, to each one's gradient.
_Backward: TypeAlias = Callable[[Sequence[Any], torch.Tensor, Sequence[bool]], Sequence[Any]]


def cos_sim(
    client: Client, x: Argument, y: Argument, *, min_squared_norm: float = 1e-8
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
    """Asks only for the gradients that autograd needs."""

    def backward(arguments: Sequence[Any], grad: torch.Tensor, needed: Sequence[bool]) -> Grads:
        wrt = None if all(needed) else "x" if needed[0] else "y"
        return gradients(*arguments, grad, wrt=wrt, **options)

    return backward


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
