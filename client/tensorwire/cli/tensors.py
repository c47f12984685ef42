"""The ``cross``, ``quantize``, ``dequantize``, ``transpose`` and ``matmul`` commands."""

from typing import Any, get_args

import click
import numpy as np

from tensorwire.cli import models
from tensorwire.cli.command import Job, op_command
from tensorwire.cli.problem import CommandError, quoted
from tensorwire.cli.progress import say
from tensorwire.options import CodeType, vector_axes

CODE_TYPES = click.Choice(get_args(CodeType))

channel_axis_option = click.option(
    "--channel-axis", type=int, metavar="AXIS", help="Each index of this axis has its own scale."
)


@op_command
@click.argument("x")
@click.argument("y")
@click.option("--axis", type=int, help="The axis of length 3, if there are several.")
def cross(job: Job, x: str, y: str, axis: int | None) -> None:
    """Compute the cross products of the 3-vectors in X and Y."""
    left, right = job.load(x), job.load(y)
    if axis is None and len(vector_axes(left.shape, right.shape)) > 1:
        raise CommandError(
            f"{x}: several axes of shape {left.shape} have length 3; "
            "pass --axis -1 if each row is a vector"
        )
    job.result("cross", left, right, axis=axis)


@op_command
@click.argument("x")
@click.option("--dtype", type=CODE_TYPES, default="int16", show_default=True, help="Of the codes.")
@click.option("--max-abs", type=float, help="What the largest code stands for, if not X's largest.")
@channel_axis_option
@click.option(
    "--strict/--no-strict", default=True, help="Refuse NaN and infinity, or give them the top code."
)
def quantize(job: Job, x: str, **options: Any) -> None:
    """Turn X into symmetric integer codes.

    An archive gets the codes, max_abs and any channel axis. Otherwise max_abs goes to standard
    error.

    A .safetensors file is a model, or a shard of one: its float weights are quantised along their
    first axis, or --channel-axis, and the rest is kept. A table shows the sizes and the errors.
    FILE.safetensors:NAME is one tensor.
    """
    axis = options["channel_axis"]
    if model := models.open_model(x):
        if options["max_abs"] is not None or not options["strict"]:
            flag = "--max-abs" if options["strict"] else "--no-strict"
            raise CommandError(f"{x}: {flag} is for one tensor; pick one, as in {x}:NAME")
        models.quantize(job, model, options["dtype"], axis or 0)
        return
    values = job.load(x)
    recorded = {} if axis is None else {"channel_axis": np.array(axis, np.int64)}
    if job.stores("quantize", values, beside=recorded, **options):
        return
    result = job.server.compute("quantize", values, **options)
    job.output.tensors(result._asdict() | recorded)
    if not job.output.holds_several:
        say(f"max_abs: {','.join(result.max_abs.ravel().astype(str))}")


@op_command
@click.argument("archive")
@channel_axis_option
def dequantize(job: Job, archive: str, channel_axis: int | None) -> None:
    """Turn an archive that quantize wrote back into float32, or into the model that it was."""
    if (model := models.open_model(archive)) and models.RECORD in model.metadata:
        if channel_axis is not None:
            raise CommandError(f"{archive}: a model records its axis; leave out --channel-axis")
        models.dequantize(job, model)
        return
    stored = archive.startswith("@")
    if not (stored or archive.lower().endswith((".npz", ".safetensors"))):
        raise CommandError(
            f"{archive}: it must be a .npz or .safetensors file of codes and max_abs, or @NAME"
        )
    prefix = f"{archive}." if stored else f"{archive}:"
    codes, max_abs = job.load(f"{prefix}codes"), job.load(f"{prefix}max_abs")
    if max_abs.shape:
        channel_axis = _channel_axis(job, archive, f"{prefix}channel_axis", channel_axis)
    job.result("dequantize", codes, max_abs, channel_axis=channel_axis)


def _channel_axis(job: Job, archive: str, member: str, given: int | None) -> int:
    """The axis that an archive records, or else the one that the user gives."""
    try:
        recorded = job.server.values(job.load(member))
    except CommandError:
        if given is not None:
            return given
        problem = "it has a scale for each channel; pass the --channel-axis that quantize had"
        raise CommandError(f"{archive}: {problem}") from None
    if recorded.size != 1 or recorded.dtype.kind not in "iu":
        raise CommandError(f"{member}: it must be one integer")
    if given not in (None, axis := int(recorded.item())):
        raise CommandError(f"{archive}: it records the axis {axis}; leave out --channel-axis")
    return axis


@op_command
@click.argument("x")
@click.option("--axes", metavar="LIST", help="Their new order, as in 2,0,1.")
def transpose(job: Job, x: str, axes: str | None) -> None:
    """Swap the last two axes of X, or permute them all."""
    try:
        order = None if axes is None else [int(axis) for axis in axes.split(",")]
    except ValueError:
        raise CommandError(f"--axes must be a list like 2,0,1, got {quoted(axes or '')}") from None
    job.result("transpose", job.load(x), axes=order)


@op_command
@click.argument("x")
@click.argument("y")
@click.option("--transpose-x", is_flag=True, help="Swap the last two axes of X first.")
@click.option("--transpose-y", is_flag=True, help="Swap the last two axes of Y first.")
@click.option("--flatten-x", default=0, metavar="N", help="Merge X's first N axes into its rows.")
@click.option("--flatten-y", default=0, metavar="N", help="Merge Y's first N axes into its rows.")
@click.option("--alpha", default=1.0, help="Multiply the product by this.")
@click.option("--quantize", type=CODE_TYPES, help="Multiply the operands' codes, exactly.")
def matmul(job: Job, x: str, y: str, **options: Any) -> None:
    """Multiply the matrices X and Y."""
    job.result("matmul", job.load(x), job.load(y), **options)
