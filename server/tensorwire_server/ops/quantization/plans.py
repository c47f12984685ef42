"""`max_abs`, `quantize` and `dequantize`."""

from tensorwire.errors import InvalidArgumentError
from tensorwire_server.core.context import Context
from tensorwire_server.core.operand import Operand
from tensorwire_server.core.spec import Shape, Spec
from tensorwire_server.ops import rules
from tensorwire_server.ops.plan import Outputs, Plan
from tensorwire_server.ops.quantization import passes
from tensorwire_server.ops.registry import op
from tensorwire_server.ops.streaming import around


@op
def max_abs(x: Operand, channel_axis: int | None = None) -> Plan:
    layout, per_channel = _channels(x, channel_axis)

    def run(ctx: Context) -> Outputs:
        return {"result": passes.largest(ctx, x.load(ctx), layout).reshape(per_channel.shape)}

    return Plan({"result": per_channel}, run, **passes.scratch(x.size, per_channel.size))


@op
def quantize(
    x: Operand,
    dtype: str = "int16",
    max_abs: Operand | None = None,
    channel_axis: int | None = None,
    strict: bool = False,
    paddle_compat: bool = False,
) -> Plan:
    if strict and paddle_compat:
        raise InvalidArgumentError("strict and paddle_compat exclude each other, got both")
    strict = not paddle_compat
    codes = Spec(x.shape, passes.code_type("dtype", dtype))
    layout, per_channel = _channels(x, channel_axis)
    if max_abs is not None:
        rules.check_shape("max_abs", max_abs, per_channel.shape)

    def run(ctx: Context) -> Outputs:
        values = x.load(ctx)
        if max_abs is not None:
            limits = passes.given_limits(ctx, max_abs)
            if strict:
                passes.finite_largest(ctx, "x", values, (1, 1, x.size))
                passes.check_finite("max_abs", limits)
        elif strict:
            limits = passes.finite_largest(ctx, "x", values, layout)
        else:
            limits = passes.largest(ctx, values, layout)
        encode = passes.encode_finite if strict else passes.encode
        return {
            "codes": encode(ctx, values, layout, limits, codes.dtype),
            "max_abs": limits.reshape(per_channel.shape),
        }

    outputs = {"codes": codes, "max_abs": per_channel}
    checks = strict * passes.BYTES_PER_CHECKED_LIMIT * per_channel.size
    return Plan(outputs, run, scratch=checks, **passes.scratch(x.size, per_channel.size))


@op
def dequantize(codes: Operand, max_abs: Operand, channel_axis: int | None = None) -> Plan:
    if codes.dtype.name not in passes.CODE_TYPES:
        raise InvalidArgumentError(f"codes must be int16 or int8, got {codes.dtype}")
    layout, per_channel = _channels(codes, channel_axis)
    if channel_axis is None and max_abs.ndim == 1:
        raise InvalidArgumentError(
            f"channel_axis is required for a max_abs of each channel, got shape {max_abs.shape}"
        )
    rules.check_shape("max_abs", max_abs, per_channel.shape)

    def run(ctx: Context) -> Outputs:
        limits = passes.given_limits(ctx, max_abs)
        return {"result": passes.decode(ctx, codes.load(ctx), layout, limits)}

    return Plan(
        {"result": Spec(codes.shape, rules.FLOAT32)},
        run,
        scratch=per_channel.nbytes,
        **passes.scratch(codes.size, per_channel.size),
    )


def _channels(x: Spec, channel_axis: int | None) -> tuple[Shape, Spec]:
    """The shape of ``x`` as ``(outer, channels, inner)``, and what its ``max_abs`` looks like."""
    if channel_axis is None:
        return (1, 1, x.size), Spec((), rules.FLOAT32)
    outer, channels, inner = around(x.shape, rules.checked_axis("channel_axis", channel_axis, x))
    layout = (1, 1, x.size) if channels == 1 else (outer, channels, inner)
    return layout, Spec((channels,), rules.FLOAT32)
