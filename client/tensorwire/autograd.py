"""Makes a call to the server one node of PyTorch's graph, for `tensorwire.torch`."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from tensorwire.arguments import stored_name
from tensorwire.client import Client
from tensorwire.errors import InvalidArgumentError
from tensorwire.results import StoredTensor

# From the client or a pipeline, and the arguments: the result, and then any tensors of indices.
Forward: TypeAlias = Callable[..., Sequence[Any]]
# From `TorchCall.run`, the arguments followed by those indices, the result's gradient, and which
# arguments need a gradient: the gradients of the first arguments.
Backward: TypeAlias = Callable[
    [Callable[..., Any], Sequence[Any], torch.Tensor, Sequence[bool]], Sequence[Any]
]


def is_stored(argument: Any) -> bool:
    return isinstance(argument, str | StoredTensor)


def as_tensor(array: Any) -> torch.Tensor:
    """A result as a tensor, on the device where it is."""
    return (
        torch.as_tensor(array)
        if isinstance(array, np.ndarray | torch.Tensor)
        else from_dlpack(array)
    )


def apply(
    op: str, client: Client, forward: Forward, backward: Backward, *arguments: Any
) -> tuple[torch.Tensor, ...]:
    """What ``forward`` gives, with the first differentiable."""
    call = TorchCall(op, client, forward, backward, arguments)
    outputs: tuple[torch.Tensor, ...] = _Result.apply(call, *arguments)  # type: ignore[no-untyped-call]
    return outputs


class TorchCall:
    """The two passes of an op, which must see the same versions of its stored arguments."""

    def __init__(
        self, op: str, client: Client, forward: Forward, backward: Backward, arguments: Any
    ) -> None:
        self.op, self.client, self.forward, self.backward = op, client, forward, backward
        self.names = [stored_name(each) for each in arguments if is_stored(each)]
        self._versions: dict[str, str] = {}

    def run(self, record: Callable[[Any], Sequence[Any]]) -> Sequence[Any]:
        """Runs what ``record`` adds to a pipeline, whose reads all see the store at one moment."""
        steps = self.client.pipeline()
        wanted = record(steps)
        try:
            answers = steps.run(*wanted, *map(steps.stat, self.names))
        except InvalidArgumentError:  # Perhaps a stored tensor has another shape by now.
            self._check([self.client.stat(name) for name in self._versions])
            raise
        if len(wanted) + len(self.names) == 1:
            return [answers]
        self._check(answers[len(wanted) :])
        return list(answers[: len(wanted)])

    def _check(self, stored: Sequence[StoredTensor]) -> None:
        for tensor in stored:
            if self._versions.setdefault(tensor.name, tensor.version) != tensor.version:
                raise RuntimeError(
                    f"{self.op}: the stored tensor {tensor.name!r} has been modified since the "
                    "forward pass, and its gradient needs the old values; write after backward()"
                )


class _Function(torch.autograd.Function):
    """What both passes do under ``torch.func``."""

    @classmethod
    def vmap(cls, info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        """One call for each member of the batch."""

        def member(number: int) -> list[Any]:
            pairs = zip(arguments, in_dims, strict=True)
            return [
                each.select(dim, number) if isinstance(dim, int) else each for each, dim in pairs
            ]

        results = [cls.apply(*member(number)) for number in range(info.batch_size)]  # type: ignore[no-untyped-call]
        outputs = [
            None if each[0] is None else torch.stack(each) for each in zip(*results, strict=True)
        ]
        return tuple(outputs), tuple(None if each is None else 0 for each in outputs)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise NotImplementedError(
            "the functions of tensorwire.torch have no forward-mode derivatives; use grad or jacrev"
        )


class _Result(_Function):
    @staticmethod
    def forward(call: TorchCall, *arguments: Any) -> tuple[torch.Tensor, ...]:
        def record(ops: Any) -> Sequence[Any]:
            return call.forward(ops, *arguments)

        outputs = call.run(record) if call.names else record(call.client)
        device = next((each.device for each in arguments if torch.is_tensor(each)), None)
        return tuple(as_tensor(each).to(device) for each in outputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        ctx.call, *arguments = inputs
        ctx.mark_non_differentiable(*output[1:])
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(*(each if torch.is_tensor(each) else None for each in arguments))
            # PyTorch notices a write to a tensor that it saved, but not one to an array or a list.
            ctx.constants = [None if torch.is_tensor(a) else copy.deepcopy(a) for a in arguments]
            ctx.indices = [each.clone() for each in output[1:]]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor, *_: Any) -> tuple[torch.Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
        arguments = [constant if tensor is None else tensor for tensor, constant in pairs]
        needed = ctx.needs_input_grad[1:]
        return None, *_Gradients.apply(ctx.call, needed, grad, *arguments, *ctx.indices)  # type: ignore[no-untyped-call]


class _Gradients(_Function):
    """The backward pass as a node of the graph, so that differentiating it raises.

    PyTorch's ``once_differentiable`` overlooks that gradients depend on the op's arguments, and so
    lets second derivatives be zero.
    """

    @staticmethod
    def forward(
        call: TorchCall, needed: Sequence[bool], grad: torch.Tensor, *arguments: Any
    ) -> tuple[torch.Tensor | None, ...]:
        gradients = call.backward(call.run, arguments, grad, needed)
        return tuple(
            as_tensor(gradients[place]).to(arguments[place]) if wanted else None
            for place, wanted in enumerate(needed)
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> NoReturn:
        raise NotImplementedError("the functions of tensorwire.torch have no second derivatives")
