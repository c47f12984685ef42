"""The servers that the wire is compared with. Run as a module, each prints its port and serves."""

import asyncio
import contextlib
import subprocess
import sys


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


def echo():
    """Bare grpcio: an asyncio server that returns its request's bytes unparsed."""
    import grpc

    async def same(request, context):
        return request

    async def serve():
        methods = {"Echo": grpc.unary_unary_rpc_method_handler(same)}
        server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Bare", methods)])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        print(port, flush=True)
        await server.wait_for_termination()

    asyncio.run(serve())


if __name__ == "__main__":
    {"flight": flight, "echo": echo}[sys.argv[1]]()
