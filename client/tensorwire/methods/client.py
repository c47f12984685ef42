"""All that the blocking and the asyncio client have in common."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Generic, Self, TypeVar

from numpy.typing import DTypeLike

from tensorwire import options
from tensorwire.methods.collections import CollectionMethods, declarations
from tensorwire.methods.kinds import method, nothing
from tensorwire.methods.ops import Ops
from tensorwire.methods.store import Store
from tensorwire.results import CollectionInfo, ServerInfo, StoredTensor

C = TypeVar("C", bound=CollectionMethods)


class ClientMethods(Ops, Store, Generic[C]):
    """The ops, the store's methods, and those that cannot be steps of a pipeline."""

    _collection: type[C]
    _transport: Any

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """A pickle holds the arguments, and makes a new client of them."""
        return functools.partial(type(self), **self._transport.arguments_to_pickle()), ()

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of whatever holds a client, such as a cloned estimator, shares the client."""
        return self

    @method
    def info(self, *, timeout: float | None = None) -> ServerInfo:
        """The server's release, back end and memory budget."""
        return self._perform("get_server_info", {}, _info, timeout)

    @method
    def list_tensors(self, *, timeout: float | None = None) -> list[StoredTensor]:
        """Every stored tensor, sorted by name."""
        return self._perform("list_tensors", {}, _tensors, timeout)

    @method
    def create_collection(
        self,
        name: str,
        dim: int,
        *,
        metric: str = "minkowski",
        p: float | None = None,
        dtype: DTypeLike | None = None,
        persistent: bool | None = None,
        exist_ok: bool = False,
        fields: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> C:
        """An empty collection. It is persistent if the server has a data folder, unless told not.

        Without a ``dtype``, vectors are uint8 for ``bit_hamming``, float64 up to 16 features, and
        otherwise float32. With ``exist_ok``, one that has this name and these settings will do,
        and without a ``dtype`` it may have any. ``fields`` declares names and their types.
        """
        op = "create_collection"
        request = {"collection": name, "dim": dim, "exist_ok": exist_ok}
        request |= options.metric_fields(op, metric, p)
        request |= {"dtype": options.vector_type(op, dtype), "persistent": persistent}
        request["fields"] = None if fields is None else declarations(op, fields)
        return self._perform(op, request, lambda: self._collection(self, name), timeout)

    @method
    def collection(self, name: str, *, timeout: float | None = None) -> C:
        """A collection that exists."""
        found = self._collection(self, name)
        return self._perform(
            "describe_collection", {"collection": name}, lambda info: found, timeout
        )

    @method
    def list_collections(self, *, timeout: float | None = None) -> list[CollectionInfo]:
        """Every collection, sorted by name."""
        return self._perform("list_collections", {}, _collections, timeout)

    @method
    def delete_collection(self, name: str, *, timeout: float | None = None) -> None:
        """Removes a collection and its rows. A missing one is no error."""
        return self._perform("delete_collection", {"collection": name}, nothing, timeout)

    @method
    def rename_collection(
        self, old: str, new: str, *, replace: bool = False, timeout: float | None = None
    ) -> None:
        """In one commit. With ``replace``, it takes the place of a collection named ``new``."""
        request = {"collection": old, "new_name": new, "replace": replace}
        return self._perform("rename_collection", request, nothing, timeout)


def _info(info: ServerInfo) -> ServerInfo:
    return info


def _tensors(tensors: list[StoredTensor]) -> list[StoredTensor]:
    return tensors


def _collections(collections: list[CollectionInfo]) -> list[CollectionInfo]:
    return collections
