"""One method per op. The searches have a file of their own."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tensorwire import options
from tensorwire.arguments import TensorLike, weak_if_number
from tensorwire.codes import Code, Paths, code_fields, paths_fields
from tensorwire.methods.kinds import step
from tensorwire.methods.searches import Searches
from tensorwire.options import CodeType, Combination, Factor, Metric, Reduction, Wrt
from tensorwire.results import (
    Array,
    Classes,
    CosSim,
    Floats,
    Grads,
    HSigmoidGrads,
    Indices,
    Quantized,
    SparseRows,
    Top,
)
from tensorwire.values import Value


def _result(result: Array) -> Array:
    return result


class Ops(Searches):
    """The ops. A tensor argument is anything array-like, or a stored tensor or its name."""

    @step(CosSim[Value])
    def cos_sim(
        self,
        x: TensorLike,
        y: TensorLike,
        *,
        min_squared_norm: float = 0.0,
        timeout: float | None = None,
    ) -> CosSim:
        """The cosine of each row of ``x`` with the same row of ``y``. The two broadcast.

        It is the true cosine at any scale, and 0 against a zero vector, unless ``min_squared_norm``
        sets a floor for the squared norms.
        """
        fields = {"x": x, "y": y, "min_squared_norm": min_squared_norm}
        return self._perform("cos_sim", fields, CosSim, timeout)

    @step(Grads[Value])
    def cos_sim_grad(
        self,
        x: TensorLike,
        y: TensorLike,
        grad: TensorLike,
        *,
        min_squared_norm: float = 0.0,
        wrt: Wrt | None = None,
        timeout: float | None = None,
    ) -> Grads:
        """The gradients of `cos_sim`. Each is summed over the axes that were broadcast."""
        fields = {"x": x, "y": y, "grad": grad, "min_squared_norm": min_squared_norm, "wrt": wrt}
        return self._perform("cos_sim_grad", fields, Grads, timeout)

    @step(Value)
    def cdist(
        self,
        x: TensorLike,
        y: TensorLike,
        *,
        p: float | None = None,
        metric: Metric = "minkowski",
        compute_mode: int | None = None,
        timeout: float | None = None,
    ) -> Floats:
        """All distances: ``(..., P, M)`` and ``(..., R, M)`` give ``(..., P, R)``.

        ``p`` runs from 0 to infinity and is 2 by default. Batch axes broadcast.
        """
        options.check_compute_mode(compute_mode)
        measure = options.metric_fields("cdist", metric, p)
        return self._perform("cdist", {"x": x, "y": y, **measure}, _result, timeout)

    @step(Grads[Value])
    def cdist_grad(
        self,
        x: TensorLike,
        y: TensorLike,
        grad: TensorLike,
        *,
        p: float | None = None,
        metric: Metric = "minkowski",
        wrt: Wrt | None = None,
        timeout: float | None = None,
    ) -> Grads:
        """The gradients of `cdist`, summed over broadcast batch axes."""
        measure = options.metric_fields("cdist_grad", metric, p)
        fields = {"x": x, "y": y, "grad": grad, "wrt": wrt, **measure}
        return self._perform("cdist_grad", fields, Grads, timeout)

    @step(Value)
    def cross(
        self, x: TensorLike, y: TensorLike, *, axis: int | None = None, timeout: float | None = None
    ) -> Array:
        """The cross product along ``axis``, which may be left out if only one has length 3.

        ``x`` and ``y`` broadcast on the other axes.
        """
        return self._perform("cross", {"x": x, "y": y, "axis": axis}, _result, timeout)

    @step(Grads[Value])
    def cross_grad(
        self,
        x: TensorLike,
        y: TensorLike,
        grad: TensorLike,
        *,
        axis: int | None = None,
        wrt: Wrt | None = None,
        timeout: float | None = None,
    ) -> Grads:
        """The gradients of `cross`: ``dx = y × grad`` and ``dy = grad × x``.

        Each is summed over the axes that were broadcast.
        """
        fields = {"x": x, "y": y, "grad": grad, "axis": axis, "wrt": wrt}
        return self._perform("cross_grad", fields, Grads, timeout)

    @step(Value)
    def max_abs(
        self, x: TensorLike, *, channel_axis: int | None = None, timeout: float | None = None
    ) -> NDArray[np.float32]:
        """The largest magnitude, skipping NaN: one value, or one per index of ``channel_axis``."""
        return self._perform("max_abs", {"x": x, "channel_axis": channel_axis}, _result, timeout)

    @step(Quantized[Value, Value])
    def quantize(
        self,
        x: TensorLike,
        *,
        dtype: CodeType = "int16",
        max_abs: TensorLike | None = None,
        channel_axis: int | None = None,
        strict: bool = True,
        timeout: float | None = None,
    ) -> Quantized:
        """Symmetric integer codes, in which ``max_abs`` becomes 32767 or 127.

        NaN and infinity are refused, and a ``max_abs`` of 0 gives codes of 0. ``strict=False``
        gives all of those the largest code, as Paddle-Lite does.
        """
        fields = {
            "x": x,
            "dtype": options.code_type("quantize", "dtype", dtype),
            "max_abs": max_abs,
            "channel_axis": channel_axis,
            "strict": strict,
            "paddle_compat": strict is not None and not strict,
        }
        return self._perform(
            "quantize", fields, functools.partial(Quantized, channel_axis=channel_axis), timeout
        )

    @step(Value)
    def dequantize(
        self,
        codes: Factor,
        max_abs: TensorLike | None = None,
        *,
        channel_axis: int | None = None,
        timeout: float | None = None,
    ) -> NDArray[np.float32]:
        """The float32 values that int8 or int16 ``codes``, or a whole `Quantized`, stand for."""
        fields = options.dequantize_fields(codes, max_abs, channel_axis)
        return self._perform("dequantize", fields, _result, timeout)

    @step(Value)
    def transpose(
        self, x: TensorLike, *, axes: Sequence[int] | None = None, timeout: float | None = None
    ) -> Array:
        """``x`` with its axes permuted, row-major. By default the last two are swapped."""
        return self._perform("transpose", {"x": x, "axes": axes}, _result, timeout)

    @step(Value)
    def matmul(
        self,
        x: Factor,
        y: Factor,
        *,
        transpose_x: bool = False,
        transpose_y: bool = False,
        alpha: float = 1.0,
        flatten_x: int = 0,
        flatten_y: int = 0,
        quantize: CodeType | None = None,
        timeout: float | None = None,
    ) -> Floats:
        """``alpha`` times the matrix product. With ``quantize``, that of the operands' codes.

        Either operand may be a `Quantized`, whose ``max_abs`` is one value, or one for each row of
        the result (for ``x``) or each column (for ``y``). Floats beside it stay floats, unless
        ``quantize`` names the type of its codes.
        ``flatten_x=c`` first merges the leading ``c`` axes into rows and the rest into columns.
        """
        fields = {
            **options.factor_fields("x", x),
            **options.factor_fields("y", y),
            "transpose_x": transpose_x,
            "transpose_y": transpose_y,
            "alpha": alpha,
            "flatten_x": flatten_x,
            "flatten_y": flatten_y,
            "quantize": options.code_type("matmul", "quantize", quantize),
        }
        return self._perform("matmul", fields, _result, timeout)

    @step(Paths[Value])
    def bit_code_paths(
        self, labels: TensorLike, num_classes: int, *, timeout: float | None = None
    ) -> Paths[Indices]:
        """The paths of a `SimpleCode` as tables, leaf to root, padded with -1 and 0."""
        fields = {"labels": labels, "num_classes": num_classes}
        return self._perform("bit_code_paths", fields, Paths, timeout)

    @step(Value)
    def bit_code_add(
        self, code: Code, tmat: TensorLike, vec: TensorLike, *, timeout: float | None = None
    ) -> Floats:
        """``tmat`` after ``tmat[i, j] += vec[node]``."""
        fields = {"code": code_fields("bit_code_add", code), "tmat": tmat, "vec": vec}
        return self._perform("bit_code_add", fields, _result, timeout)

    @step(Value)
    def bit_code_add_grad(
        self, code: Code, tmat: TensorLike, vec: TensorLike, *, timeout: float | None = None
    ) -> Floats:
        """``vec`` after ``vec[node] += tmat[i, j]``."""
        fields = {"code": code_fields("bit_code_add_grad", code), "tmat": tmat, "vec": vec}
        return self._perform("bit_code_add_grad", fields, _result, timeout)

    @step(Value)
    def bit_code_sum(
        self, code: Code, tmat: TensorLike, *, scale: float = 1.0, timeout: float | None = None
    ) -> Floats:
        """For each sample, ``scale`` times the sum of ``tmat[i, j]`` where its bit is 1."""
        fields = {"code": code_fields("bit_code_sum", code), "tmat": tmat, "scale": scale}
        return self._perform("bit_code_sum", fields, _result, timeout)

    @step(Value)
    def bit_code_sub(self, code: Code, tmat: TensorLike, *, timeout: float | None = None) -> Floats:
        """``tmat`` after ``tmat[i, j] -= bit``."""
        fields = {"code": code_fields("bit_code_sub", code), "tmat": tmat}
        return self._perform("bit_code_sub", fields, _result, timeout)

    @step(Value)
    def bit_code_mul(
        self,
        code: Code,
        tmat: TensorLike,
        weight: TensorLike,
        x: TensorLike,
        *,
        timeout: float | None = None,
    ) -> Floats:
        """``tmat`` after ``tmat[i, j] += <weight[node], x[i]>``."""
        fields = {"code": code_fields("bit_code_mul", code), "tmat": tmat, "weight": weight, "x": x}
        return self._perform("bit_code_mul", fields, _result, timeout)

    @step(Value)
    def bit_code_mul_grad_weight(
        self,
        code: Code,
        tmat: TensorLike,
        weight: TensorLike,
        x: TensorLike,
        *,
        timeout: float | None = None,
    ) -> Floats:
        """``weight`` after ``weight[node] += tmat[i, j] * x[i]``."""
        fields = {
            "code": code_fields("bit_code_mul_grad_weight", code),
            "tmat": tmat,
            "weight": weight,
            "x": x,
        }
        return self._perform("bit_code_mul_grad_weight", fields, _result, timeout)

    @step(SparseRows[Value, Value])
    def bit_code_mul_grad_weight_sparse(
        self, code: Code, tmat: TensorLike, x: TensorLike, *, timeout: float | None = None
    ) -> SparseRows:
        """The sums of `bit_code_mul_grad_weight`, for the touched nodes alone."""
        fields = {
            "code": code_fields("bit_code_mul_grad_weight_sparse", code),
            "tmat": tmat,
            "x": x,
        }
        return self._perform("bit_code_mul_grad_weight_sparse", fields, SparseRows, timeout)

    @step(Value)
    def bit_code_mul_grad_error(
        self,
        code: Code,
        tmat: TensorLike,
        weight: TensorLike,
        x: TensorLike,
        *,
        timeout: float | None = None,
    ) -> Floats:
        """``x`` after ``x[i] += tmat[i, j] * weight[node]`` for every step ``j``."""
        fields = {
            "code": code_fields("bit_code_mul_grad_error", code),
            "tmat": tmat,
            "weight": weight,
            "x": x,
        }
        return self._perform("bit_code_mul_grad_error", fields, _result, timeout)

    @step(Value)
    def hsigmoid_loss(
        self,
        x: TensorLike,
        code: Code,
        weight: TensorLike,
        bias: TensorLike | None = None,
        *,
        paddle_compat: bool = False,
        timeout: float | None = None,
    ) -> Floats:
        """Each sample's negative log-likelihood under a hierarchical sigmoid.

        ``paddle_compat`` clips logits to ±40 and adds ln 2 for each padded step, as Paddle does.
        """
        fields = {
            "x": x,
            "code": code_fields("hsigmoid_loss", code),
            "weight": weight,
            "bias": bias,
            "paddle_compat": paddle_compat,
        }
        return self._perform("hsigmoid_loss", fields, _result, timeout)

    @step(HSigmoidGrads[Value, Value])
    def hsigmoid_loss_grad(
        self,
        x: TensorLike,
        code: Code,
        weight: TensorLike,
        bias: TensorLike | None = None,
        *,
        grad: TensorLike | None = None,
        sparse: bool = False,
        timeout: float | None = None,
    ) -> HSigmoidGrads:
        """`hsigmoid_loss` and its gradients. ``grad`` weights the gradients, not the loss."""
        fields = {
            "x": x,
            "code": code_fields("hsigmoid_loss_grad", code),
            "weight": weight,
            "bias": bias,
            "grad": grad,
            "sparse": sparse,
        }
        return self._perform("hsigmoid_loss_grad", fields, HSigmoidGrads, timeout)

    @step(Classes[Value, Value])
    def hsigmoid_topk(
        self,
        x: TensorLike,
        tree: int | Paths[TensorLike],
        weight: TensorLike,
        bias: TensorLike | None = None,
        k: int = 1,
        *,
        timeout: float | None = None,
    ) -> Classes:
        """The exact ``k`` likeliest classes.

        ``tree`` is the number of classes of a simple code, or a leaf-to-root path per class.
        """
        shape = (
            {"paths": paths_fields("hsigmoid_topk", tree)}
            if isinstance(tree, tuple)
            else {"num_classes": tree}
        )
        fields = {"x": x, "weight": weight, "bias": bias, "k": k, **shape}
        return self._perform("hsigmoid_topk", fields, Classes, timeout)

    @step(Value)
    def take(
        self, x: TensorLike, indices: TensorLike, *, axis: int = 0, timeout: float | None = None
    ) -> Array:
        """The slices of ``x`` at ``indices``, which may have any shape but none negative."""
        return self._perform("take", {"x": x, "indices": indices, "axis": axis}, _result, timeout)

    @step(Top[Value, Value])
    def topk(
        self,
        x: TensorLike,
        k: int,
        *,
        axis: int = -1,
        largest: bool = False,
        timeout: float | None = None,
    ) -> Top:
        """The ``k`` smallest or largest values along ``axis``, or all if there are fewer."""
        return self._perform(
            "topk", {"x": x, "k": k, "axis": axis, "largest": largest}, Top, timeout
        )

    @step(Value)
    def reduce(
        self,
        x: TensorLike,
        how: Reduction,
        *,
        axis: int | None = None,
        keepdims: bool = False,
        timeout: float | None = None,
    ) -> Array:
        """The sum, mean, minimum or maximum along ``axis``, or of all elements."""
        fields = {"x": x, "how": how, "axis": axis, "keepdims": keepdims}
        return self._perform("reduce", fields, _result, timeout)

    @step(Value)
    def combine(
        self, x: TensorLike, y: TensorLike, how: Combination, *, timeout: float | None = None
    ) -> Array:
        """Arithmetic element by element. Shapes broadcast, and a Python number widens nothing."""
        fields = {"x": weak_if_number(x), "y": weak_if_number(y), "how": how}
        return self._perform("combine", fields, _result, timeout)

    @step(Value)
    def reshape(
        self, x: TensorLike, shape: int | Sequence[int], *, timeout: float | None = None
    ) -> Array:
        """The elements of ``x`` in another shape, in which one extent may be -1."""
        return self._perform(
            "reshape", {"x": x, "shape": options.shape_field(shape)}, _result, timeout
        )

    @step(Value)
    def cast(self, x: TensorLike, dtype: DTypeLike, *, timeout: float | None = None) -> Array:
        """``x`` as ``dtype``. Floats may round but not overflow, and integers must be exact."""
        return self._perform("cast", {"x": x, "dtype": options.type_word(dtype)}, _result, timeout)
