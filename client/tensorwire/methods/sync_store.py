"""Derived from async_store.py by `make generate`. Do not edit."""

from typing import Any

from tensorwire.arguments import Input, TensorLike, resolve, stored_name
from tensorwire.methods.sync_calls import SyncCalls
from tensorwire.methods.sync_pipeline import SyncPipeline
from tensorwire.results import Array, StoredTensor
from tensorwire.wire.replies import stored_tensor
from tensorwire.wire.requests import Progress, Request, check_progress
from tensorwire.wire.schema import METHODS


class SyncStore(SyncCalls):
    """Tensors kept on the server.

    A write is atomic and is never retried. With ``if_version`` it happens only while that is the
    tensor's version, where ``""`` stands for no tensor, and so is safe to repeat.
    """

    def pipeline(self) -> SyncPipeline:
        """An empty pipeline: several ops and writes, run as one call."""
        return SyncPipeline(self)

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
        return self._upload(
            "put",
            name,
            timeout,
            progress,
            tensor=Input(tensor),
            persistent=persistent,
            if_version=if_version,
        )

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

        ``persistent`` is as in `put`, and applies only to a tensor that this call creates.
        """
        return self._upload(
            "append",
            name,
            timeout,
            progress,
            values=Input(values),
            persistent=persistent,
            if_version=if_version,
        )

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
        return self._upload(
            "set_rows",
            name,
            timeout,
            indices=Input(indices),
            values=Input(values),
            if_version=if_version,
        )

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
        return self._upload(
            "add_to_rows",
            name,
            timeout,
            indices=Input(indices),
            values=Input(values),
            scale=scale,
            if_version=if_version,
        )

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
        check_progress("get", progress)
        fields = resolve("get", {"name": stored_name(name), "indices": Input(indices)})
        request = Request("get", METHODS["get"].request, {"header": fields}, stream_large=True)
        reply = self._read(METHODS["get"], request, self._attempts("get", timeout), progress)
        return reply.tensors["tensor"]

    def stat(self, name: str | StoredTensor, *, timeout: float | None = None) -> StoredTensor:
        """A stored tensor's description, or the error that any use of its name would give."""
        request = Request(
            "stat", METHODS["stat"].request, resolve("stat", {"name": stored_name(name)})
        )
        reply = self._read(METHODS["stat"], request, self._attempts("stat", timeout))
        return stored_tensor(reply.messages[0].stored)

    def list_tensors(self, *, timeout: float | None = None) -> list[StoredTensor]:
        """Every stored tensor, sorted by name."""
        method = METHODS["list_tensors"]
        request = Request(method.name, method.request, {})
        reply = self._read(method, request, self._attempts(method.name, timeout))
        return [stored_tensor(tensor) for page in reply.messages for tensor in page.tensors]

    def delete(
        self,
        name: str | StoredTensor,
        *,
        if_version: str | None = None,
        timeout: float | None = None,
    ) -> None:
        """Removes a tensor. A missing name is fine."""
        fields = resolve("delete", {"name": stored_name(name), "if_version": if_version})
        request = Request("delete", METHODS["delete"].request, fields)
        self._write(METHODS["delete"], request, self._attempts("delete", timeout))

    def _upload(
        self,
        op: str,
        name: str | StoredTensor,
        timeout: float | None,
        progress: Progress | None = None,
        /,
        **fields: Any,
    ) -> StoredTensor:
        header = resolve(op, {"name": stored_name(name), **fields})
        request = Request(
            op, METHODS[op].request, {"header": header}, stream_large=True, progress=progress
        )
        reply = self._write(METHODS[op], request, self._attempts(op, timeout))
        return stored_tensor(reply.messages[0].stored)
