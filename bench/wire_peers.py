"""The servers that the wire is compared with. Run as a module, each prints its port and serves."""

import asyncio
import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor


@contextlib.contextmanager
def running(name):
    """Gives the address of the server ``name``, in a process of its own."""
    command = [sys.executable, "-m", __name__, name]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def flight():
    """Keeps the last table that it was sent, and sends it back."""
    from pyarrow import flight

    class Keeper(flight.FlightServerBase):
        def do_put(self, context, descriptor, reader, writer):
            self.table = reader.read_all()

        def do_get(self, context, ticket):
            return flight.RecordBatchStream(self.table)

    server = Keeper("grpc://127.0.0.1:0")
    print(server.port, flush=True)
    server.serve()


def _listen(server, same):
    import grpc

    methods = {"Echo": grpc.unary_unary_rpc_method_handler(same)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bare", methods)])
    return server.add_insecure_port("127.0.0.1:0")


def threaded_echo():
    """Bare grpcio: it returns its request's bytes unparsed."""
    import grpc

    server = grpc.server(ThreadPoolExecutor(1))
    port = _listen(server, lambda request, context: request)
    server.start()
    print(port, flush=True)
    server.wait_for_termination()


def asyncio_echo():
    import grpc

    async def same(request, context):
        return request

    async def serve():
        port = _listen(server := grpc.aio.server(), same)
        await server.start()
        print(port, flush=True)
        await server.wait_for_termination()

    asyncio.run(serve())


if __name__ == "__main__":
    {"flight": flight, "threaded": threaded_echo, "asyncio": asyncio_echo}[sys.argv[1]]()
