"""Derived from async_ops.py by `make generate`. Do not edit."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

from tensorwire import options
from tensorwire.arguments import Input, TensorLike, weak_if_number
from tensorwire.codes import Code, Paths, code_fields, paths_fields
from tensorwire.options import CodeType, Combination, Factor, Metric, Reduction, Wrt
from tensorwire.results import (
    Classes,
    CosSim,
    Grads,
    HSigmoidGrads,
    Matches,
    Neighbors,
    Quantized,
    SparseRows,
    Top,
)
from tensorwire.values import Value


class PipelineOps(ABC):
    """The ops. A tensor argument is anything array-like, or a stored tensor or its name."""

    @abstractmethod
    def _compute(self, op: str, /, **fields: Any) -> dict[str, Value]:
        """Runs ``op`` on its request's fields, and gives its response's tensors by name."""

    def _result(self, op: str, /, **fields: Any) -> Value:
        return self._compute(op, **fields)["result"]

    def _bit_code(self, op: str, code: Code, **tensors: TensorLike) -> Value:
        inputs = {name: Input(tensor) for name, tensor in tensors.items()}
        return self._result(op, code=code_fields(op, code), **inputs)

    def cos_sim(
        self,
        x: TensorLike,
        y: TensorLike,
        *,
        min_squared_norm: float = 0.0,
    ) -> CosSim[Value]:
        """The cosine of each row of ``x`` with the same row of ``y``. The two broadcast.

        It is the true cosine at any scale, and 0 against a zero vector, unless ``min_squared_norm``
        sets a floor for the squared norms.
        """
        reply = self._compute("cos_sim", x=Input(x), y=Input(y), min_squared_norm=min_squared_norm)
        return CosSim(**reply)

    def cos_sim_grad(
        self,
        x: TensorLike,
        y: TensorLike,
        grad: TensorLike,
        *,
        min_squared_norm: float = 0.0,
        wrt: Wrt | None = None,
    ) -> Grads[Value]:
        """The gradients of `cos_sim`. Each is summed over the axes that were broadcast."""
        reply = self._compute(
            "cos_sim_grad",
            x=Input(x),
            y=Input(y),
            grad=Input(grad),
            min_squared_norm=min_squared_norm,
            wrt=wrt,
        )
        return Grads(**reply)

    def cdist(
        self,
        x: TensorLike,
        y: TensorLike,
        *,
        p: float | None = None,
        metric: Metric = "minkowski",
        compute_mode: int | None = None,
    ) -> Value:
        """All distances: ``(..., P, M)`` and ``(..., R, M)`` give ``(..., P, R)``.

        ``p`` runs from 0 to infinity and is 2 by default. Batch axes broadcast.
        """
        options.check_compute_mode(compute_mode)
        measure = options.metric_fields("cdist", metric, p)
        return self._result("cdist", x=Input(x), y=Input(y), **measure)

    def cdist_grad(
        self,
        x: TensorLike,
        y: TensorLike,
        grad: TensorLike,
        *,
        p: float | None = None,
        metric: Metric = "minkowski",
        wrt: Wrt | None = None,
    ) -> Grads[Value]:
        """The gradients of `cdist`, summed over broadcast batch axes."""
        measure = options.metric_fields("cdist_grad", metric, p)
        reply = self._compute(
            "cdist_grad", x=Input(x), y=Input(y), grad=Input(grad), wrt=wrt, **measure
        )
        return Grads(**reply)

    def knn(
        self,
        queries: TensorLike | None,
        corpus: TensorLike,
        k: int,
        *,
        p: float | None = None,
        metric: Metric = "minkowski",
        mask: TensorLike | None = None,
        exclude: TensorLike | None = None,
        include: TensorLike | None = None,
        candidates: TensorLike | None = None,
        groups: TensorLike | None = None,
        query_groups: TensorLike | None = None,
        lengths: TensorLike | None = None,
    ) -> Neighbors[Value, Value]:
        """The exact ``k`` nearest rows of ``corpus``, or all eligible rows if there are fewer.

        With ``queries=None`` each row searches the others. ``mask`` keeps the rows marked true,
        ``include`` those listed, and ``exclude`` lists rows to leave out. Each query ranks only its
        own ``candidates``, and no row of its own group. A corpus of shape (B, N, M) is a batch of
        searches, with ``lengths`` rows in each. Where queries differ in their eligible rows, a
        short answer is padded with a distance of infinity and the index N.
        """
        reply = self._compute(
            "knn",
            queries=Input(queries),
            corpus=Input(corpus),
            k=k,
            mask=Input(mask),
            exclude=Input(exclude),
            include=Input(include),
            candidates=Input(candidates),
            groups=Input(groups),
            query_groups=Input(query_groups),
            lengths=Input(lengths),
            **options.metric_fields("knn", metric, p),
        )
        return Neighbors(**reply)

    def radius_search(
        self,
        queries: TensorLike | None,
        corpus: TensorLike,
        radius: TensorLike,
        *,
        p: float | None = None,
        metric: Metric = "minkowski",
        mask: TensorLike | None = None,
        exclude: TensorLike | None = None,
        include: TensorLike | None = None,
        groups: TensorLike | None = None,
        query_groups: TensorLike | None = None,
        max_neighbors: int | None = None,
    ) -> Matches[Value, Value]:
        """Every row of ``corpus`` at a distance of at most ``radius``, in the order of `knn`.

        ``radius`` is one number, or one for each query. ``max_neighbors`` keeps each query's
        nearest. The filters are those of `knn`.
        """
        reply = self._compute(
            "radius_search",
            queries=Input(queries),
            corpus=Input(corpus),
            mask=Input(mask),
            exclude=Input(exclude),
            include=Input(include),
            groups=Input(groups),
            query_groups=Input(query_groups),
            max_neighbors=max_neighbors,
            **options.radius_fields(radius),
            **options.metric_fields("radius_search", metric, p),
        )
        return Matches(**reply)

    def cross(
        self,
        x: TensorLike,
        y: TensorLike,
        *,
        axis: int | None = None,
    ) -> Value:
        """The cross product along ``axis``, which may be left out if only one has length 3.

        ``x`` and ``y`` broadcast on the other axes.
        """
        return self._result("cross", x=Input(x), y=Input(y), axis=axis)

    def cross_grad(
        self,
        x: TensorLike,
        y: TensorLike,
        grad: TensorLike,
        *,
        axis: int | None = None,
        wrt: Wrt | None = None,
    ) -> Grads[Value]:
        """The gradients of `cross`: ``dx = y × grad`` and ``dy = grad × x``.

        Each is summed over the axes that were broadcast.
        """
        reply = self._compute(
            "cross_grad", x=Input(x), y=Input(y), grad=Input(grad), axis=axis, wrt=wrt
        )
        return Grads(**reply)

    def max_abs(
        self,
        x: TensorLike,
        *,
        channel_axis: int | None = None,
    ) -> Value:
        """The largest magnitude, skipping NaN: one value, or one per index of ``channel_axis``."""
        return self._result("max_abs", x=Input(x), channel_axis=channel_axis)

    def quantize(
        self,
        x: TensorLike,
        *,
        dtype: CodeType = "int16",
        max_abs: TensorLike | None = None,
        channel_axis: int | None = None,
        strict: bool = True,
    ) -> Quantized[Value, Value]:
        """Symmetric integer codes, in which ``max_abs`` becomes 32767 or 127.

        NaN and infinity are refused, and a ``max_abs`` of 0 gives codes of 0. ``strict=False``
        gives all of those the largest code, as Paddle-Lite does.
        """
        reply = self._compute(
            "quantize",
            x=Input(x),
            dtype=options.code_type("quantize", "dtype", dtype),
            max_abs=Input(max_abs),
            channel_axis=channel_axis,
            strict=strict,
            paddle_compat=not strict,
        )
        return Quantized(**reply, channel_axis=channel_axis)

    def dequantize(
        self,
        codes: Factor,
        max_abs: TensorLike | None = None,
        *,
        channel_axis: int | None = None,
    ) -> Value:
        """The float32 values that int8 or int16 ``codes``, or a whole `Quantized`, stand for."""
        fields = options.dequantize_fields(codes, max_abs, channel_axis)
        return self._result("dequantize", **fields)

    def transpose(
        self,
        x: TensorLike,
        *,
        axes: Sequence[int] | None = None,
    ) -> Value:
        """``x`` with its axes permuted, row-major. By default the last two are swapped."""
        return self._result("transpose", x=Input(x), axes=axes)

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
    ) -> Value:
        """``alpha`` times the matrix product. With ``quantize``, that of the operands' codes.

        Either operand may be a `Quantized`, whose ``max_abs`` is one value, or one for each row of
        the result (for ``x``) or each column (for ``y``). Floats beside it stay floats, unless
        ``quantize`` names the type of its codes.
        ``flatten_x=c`` first merges the leading ``c`` axes into rows and the rest into columns.
        """
        return self._result(
            "matmul",
            **options.factor_fields("x", x),
            **options.factor_fields("y", y),
            transpose_x=transpose_x,
            transpose_y=transpose_y,
            alpha=alpha,
            flatten_x=flatten_x,
            flatten_y=flatten_y,
            quantize=options.code_type("matmul", "quantize", quantize),
        )

    def bit_code_paths(
        self,
        labels: TensorLike,
        num_classes: int,
    ) -> Paths[Value]:
        """The paths of a `SimpleCode` as tables, leaf to root, padded with -1 and 0."""
        reply = self._compute("bit_code_paths", labels=Input(labels), num_classes=num_classes)
        return Paths(**reply)

    def bit_code_add(
        self,
        code: Code,
        tmat: TensorLike,
        vec: TensorLike,
    ) -> Value:
        """``tmat`` after ``tmat[i, j] += vec[node]``."""
        return self._bit_code("bit_code_add", code, tmat=tmat, vec=vec)

    def bit_code_add_grad(
        self,
        code: Code,
        tmat: TensorLike,
        vec: TensorLike,
    ) -> Value:
        """``vec`` after ``vec[node] += tmat[i, j]``."""
        return self._bit_code("bit_code_add_grad", code, tmat=tmat, vec=vec)

    def bit_code_sum(
        self,
        code: Code,
        tmat: TensorLike,
        *,
        scale: float = 1.0,
    ) -> Value:
        """For each sample, ``scale`` times the sum of ``tmat[i, j]`` where its bit is 1."""
        op = "bit_code_sum"
        return self._result(op, code=code_fields(op, code), tmat=Input(tmat), scale=scale)

    def bit_code_sub(
        self,
        code: Code,
        tmat: TensorLike,
    ) -> Value:
        """``tmat`` after ``tmat[i, j] -= bit``."""
        return self._bit_code("bit_code_sub", code, tmat=tmat)

    def bit_code_mul(
        self,
        code: Code,
        tmat: TensorLike,
        weight: TensorLike,
        x: TensorLike,
    ) -> Value:
        """``tmat`` after ``tmat[i, j] += <weight[node], x[i]>``."""
        return self._bit_code("bit_code_mul", code, tmat=tmat, weight=weight, x=x)

    def bit_code_mul_grad_weight(
        self,
        code: Code,
        tmat: TensorLike,
        weight: TensorLike,
        x: TensorLike,
    ) -> Value:
        """``weight`` after ``weight[node] += tmat[i, j] * x[i]``."""
        return self._bit_code("bit_code_mul_grad_weight", code, tmat=tmat, weight=weight, x=x)

    def bit_code_mul_grad_weight_sparse(
        self,
        code: Code,
        tmat: TensorLike,
        x: TensorLike,
    ) -> SparseRows[Value, Value]:
        """The sums of `bit_code_mul_grad_weight`, for the touched nodes alone."""
        op = "bit_code_mul_grad_weight_sparse"
        reply = self._compute(op, code=code_fields(op, code), tmat=Input(tmat), x=Input(x))
        return SparseRows(**reply)

    def bit_code_mul_grad_error(
        self,
        code: Code,
        tmat: TensorLike,
        weight: TensorLike,
        x: TensorLike,
    ) -> Value:
        """``x`` after ``x[i] += tmat[i, j] * weight[node]`` for every step ``j``."""
        return self._bit_code("bit_code_mul_grad_error", code, tmat=tmat, weight=weight, x=x)

    def hsigmoid_loss(
        self,
        x: TensorLike,
        code: Code,
        weight: TensorLike,
        bias: TensorLike | None = None,
        *,
        paddle_compat: bool = False,
    ) -> Value:
        """Each sample's negative log-likelihood under a hierarchical sigmoid.

        ``paddle_compat`` clips logits to ±40 and adds ln 2 for each padded step, as Paddle does.
        """
        return self._result(
            "hsigmoid_loss",
            x=Input(x),
            code=code_fields("hsigmoid_loss", code),
            weight=Input(weight),
            bias=Input(bias),
            paddle_compat=paddle_compat,
        )

    def hsigmoid_loss_grad(
        self,
        x: TensorLike,
        code: Code,
        weight: TensorLike,
        bias: TensorLike | None = None,
        *,
        grad: TensorLike | None = None,
        sparse: bool = False,
    ) -> HSigmoidGrads[Value, Value]:
        """`hsigmoid_loss` and its gradients. ``grad`` weights the gradients, not the loss."""
        reply = self._compute(
            "hsigmoid_loss_grad",
            x=Input(x),
            code=code_fields("hsigmoid_loss_grad", code),
            weight=Input(weight),
            bias=Input(bias),
            grad=Input(grad),
            sparse=sparse,
        )
        return HSigmoidGrads(**reply)

    def hsigmoid_topk(
        self,
        x: TensorLike,
        tree: int | Paths[TensorLike],
        weight: TensorLike,
        bias: TensorLike | None = None,
        k: int = 1,
    ) -> Classes[Value, Value]:
        """The exact ``k`` likeliest classes.

        ``tree`` is the number of classes of a simple code, or a leaf-to-root path per class.
        """
        op = "hsigmoid_topk"
        shape = (
            {"paths": paths_fields(op, tree)} if isinstance(tree, tuple) else {"num_classes": tree}
        )
        reply = self._compute(op, x=Input(x), weight=Input(weight), bias=Input(bias), k=k, **shape)
        return Classes(**reply)

    def take(
        self,
        x: TensorLike,
        indices: TensorLike,
        *,
        axis: int = 0,
    ) -> Value:
        """The slices of ``x`` at ``indices``, which may have any shape but none negative."""
        return self._result("take", x=Input(x), indices=Input(indices), axis=axis)

    def topk(
        self,
        x: TensorLike,
        k: int,
        *,
        axis: int = -1,
        largest: bool = False,
    ) -> Top[Value, Value]:
        """The ``k`` smallest or largest values along ``axis``, or all if there are fewer."""
        reply = self._compute("topk", x=Input(x), k=k, axis=axis, largest=largest)
        return Top(**reply)

    def reduce(
        self,
        x: TensorLike,
        how: Reduction,
        *,
        axis: int | None = None,
        keepdims: bool = False,
    ) -> Value:
        """The sum, mean, minimum or maximum along ``axis``, or of all elements."""
        return self._result("reduce", x=Input(x), how=how, axis=axis, keepdims=keepdims)

    def combine(
        self,
        x: TensorLike,
        y: TensorLike,
        how: Combination,
    ) -> Value:
        """Arithmetic element by element. Shapes broadcast, and a Python number widens nothing."""
        return self._result(
            "combine", x=Input(weak_if_number(x)), y=Input(weak_if_number(y)), how=how
        )

    def reshape(
        self,
        x: TensorLike,
        shape: int | Sequence[int],
    ) -> Value:
        """The elements of ``x`` in another shape, in which one extent may be -1."""
        return self._result("reshape", x=Input(x), shape=options.shape_field(shape))

    def cast(
        self,
        x: TensorLike,
        dtype: DTypeLike,
    ) -> Value:
        """``x`` as ``dtype``. Floats may round but not overflow, and integers must be exact."""
        return self._result("cast", x=Input(x), dtype=options.type_word(dtype))
