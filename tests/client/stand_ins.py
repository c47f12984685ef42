"""Stand-ins for either end of a call."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest

from tensorwire import AsyncClient, Client
from tensorwire.wire.schema import METHODS


class Blocking:
    """An `AsyncClient` behind blocking methods, so that one test serves both clients."""

    def __init__(self, address):
        self._runner = asyncio.Runner()
        self._client = AsyncClient(address)

    def __getattr__(self, name):
        return lambda *args, **kwargs: self._runner.run(
            getattr(self._client, name)(*args, **kwargs)
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()
        self._runner.close()


both_clients = pytest.mark.parametrize("connect", [Client, Blocking], ids=["sync", "async"])


@contextmanager
def answering(listen="127.0.0.1:0", **handlers):
    """Gives the port of a server whose methods are generators, from bytes to messages or bytes."""

    class Handlers(grpc.GenericRpcHandler):
        def service(self, details):
            for name, handler in handlers.items():
                if METHODS[name].path == details.method:
                    return grpc.stream_stream_rpc_method_handler(handler, None, serialized)
            return None

    def serialized(message):
        return message if isinstance(message, bytes) else message.SerializeToString()

    server = grpc.server(ThreadPoolExecutor(4), [Handlers()])
    port = server.add_insecure_port(listen)
    server.start()
    try:
        yield port
    finally:
        server.stop(0).wait()
