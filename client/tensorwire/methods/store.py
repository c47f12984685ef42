"""The methods of the store that may also be steps of a pipeline."""

from typing import Any

from tensorwire.arguments import TensorLike, stored_name
from tensorwire.methods.kinds import Methods, nothing, step
from tensorwire.options import Progress
from tensorwire.results import Array, StoredTensor
from tensorwire.values import Deferred, Value


def _stored(stored: StoredTensor) -> StoredTensor:
    return stored


def _tensor(tensor: Array) -> Array:
    return tensor


class Store(Methods):
    """Tensors kept on the server.

    A write is atomic and is never retried. With ``if_version`` it happens only while that is the
    tensor's version, where ``""`` stands for no tensor, and so is safe to repeat.
    """

    @step(Deferred[StoredTensor])
    def put(
        self,
        name: str | StoredTensor,
        tensor: TensorLike,
        *,
        persistent: bool | None = None,
        if_version: str | None = None,
        progress: Progress | None = None,
        timeout: float | None = None,
    ) -> StoredTensor:
        """Stores ``tensor`` under ``name``, replacing what was there. A stored one is copied.

        With ``persistent=None`` a name stays as it is, and a new one is persistent if the server
        has a data folder. Row updates need ``persistent=False``. ``progress`` is called with the
        bytes sent and the bytes in all, perhaps from another thread.
        """
        fields = _write(name, if_version, tensor=tensor, persistent=persistent)
        return self._perform("put", fields, _stored, timeout, progress)

    @step(Deferred[StoredTensor])
    def append(
        self,
        name: str | StoredTensor,
        values: TensorLike,
        *,
        persistent: bool | None = None,
        if_version: str | None = None,
        progress: Progress | None = None,
        timeout: float | None = None,
    ) -> StoredTensor:
        """Adds rows at the end, cast to the stored type, or creates a missing tensor.

        ``persistent`` is as in `put` for a tensor that this call creates. It changes no other, and
        so True is refused for one that is in memory.
        """
        fields = _write(name, if_version, values=values, persistent=persistent)
        return self._perform("append", fields, _stored, timeout, progress)

    @step(Deferred[StoredTensor])
    def set_rows(
        self,
        name: str | StoredTensor,
        indices: TensorLike,
        values: TensorLike,
        *,
        if_version: str | None = None,
        timeout: float | None = None,
    ) -> StoredTensor:
        """Overwrites rows in place. Of repeated indices, the last wins."""
        fields = _write(name, if_version, indices=indices, values=values)
        return self._perform("set_rows", fields, _stored, timeout)

    @step(Deferred[StoredTensor])
    def add_to_rows(
        self,
        name: str | StoredTensor,
        indices: TensorLike,
        values: TensorLike,
        *,
        scale: float = 1.0,
        if_version: str | None = None,
        timeout: float | None = None,
    ) -> StoredTensor:
        """Adds ``scale * values`` to rows in place. Repeated indices add up."""
        fields = _write(name, if_version, indices=indices, values=values, scale=scale)
        return self._perform("add_to_rows", fields, _stored, timeout)

    @step(Value)
    def get(
        self,
        name: str | StoredTensor,
        *,
        indices: TensorLike | None = None,
        progress: Progress | None = None,
        timeout: float | None = None,
    ) -> Array:
        """A stored tensor, or its rows ``indices``, all from one version.

        ``progress`` is called with the bytes received and the bytes in all.
        """
        fields = {"name": stored_name(name), "indices": indices}
        return self._perform("get", fields, _tensor, timeout, progress)

    @step(Deferred[StoredTensor])
    def stat(self, name: str | StoredTensor, *, timeout: float | None = None) -> StoredTensor:
        """A stored tensor's description, or the error that any use of its name would give."""
        return self._perform("stat", {"name": stored_name(name)}, _stored, timeout)

    @step(Deferred[None])
    def delete(
        self,
        name: str | StoredTensor,
        *,
        if_version: str | None = None,
        timeout: float | None = None,
    ) -> None:
        """Removes a tensor. A missing name is fine."""
        return self._perform("delete", _write(name, if_version), nothing, timeout)


def _write(name: str | StoredTensor, if_version: str | None, **fields: Any) -> dict[str, Any]:
    return {"name": stored_name(name), "if_version": if_version, **fields}
