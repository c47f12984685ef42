"""The transport, over loopback TCP for every contender."""

from contextlib import ExitStack
from functools import partial

import numpy as np

from bench import wire_peers
from bench.data import gaussian
from bench.workload import ONE_CALL_SERVED, Workload, absolute

SECTION = "The wire and start-up"
LARGE_VALUES = 64 << 20
# Flight is fastest with batches of about this many float32 values.
FLIGHT_BATCH = 1 << 18
STRIDE = 4099


def over_tcp(ops, d):
    """`local` uses a Unix socket, which the peers do not get."""
    from tests.support.servers import Server

    with Server(backend="numba") as server, server.client() as d.client:
        d.client.put("x", d.x)
        yield


def flight(direction):
    def peer(d):
        import pyarrow
        from pyarrow import flight

        table = pyarrow.table({"x": d.x})
        with wire_peers.running("flight") as address, flight.connect(f"grpc://{address}") as client:

            def upload():
                writer, _ = client.do_put(flight.FlightDescriptor.for_path("x"), table.schema)
                with writer:
                    writer.write_table(table, max_chunksize=FLIGHT_BATCH)

            def download():
                return client.do_get(flight.Ticket(b"x")).read_all()

            upload()
            # Flight is spared the copy into one array, which our time includes.
            yield {"up": upload, "down": download}[direction], lambda _: download()["x"].to_numpy()

    return peer


def bare_grpcio(d):
    import grpc

    def call(echo):
        return np.frombuffer(echo(d.x.tobytes()), np.float32)

    with ExitStack() as running:
        forms = {}
        for kind in ("threaded", "asyncio"):
            address = running.enter_context(wire_peers.running(kind))
            channel = running.enter_context(grpc.insecure_channel(address))
            forms[f"{kind} server"] = partial(call, channel.unary_unary("/Bare/Echo"))
        yield forms


def transfer(name, direction, ours):
    return Workload(
        name=f"{name}, 256 MiB",
        section=SECTION,
        data=lambda scale: {"x": gaussian(LARGE_VALUES)},
        on="own",
        prepare=over_tcp,
        ours=ours,
        peers={"Arrow Flight": flight(direction)},
        target=0.7,
        reference=lambda d: d.x[::STRIDE],
        sample=lambda result, d: (result() if callable(result) else result)[::STRIDE],
        error=absolute,
        tolerance=0,
    )


def upload(ops, d):
    stored = d.client.put("x", d.x)
    return lambda: d.client.get(stored)  # Called only to check the result.


WORKLOADS = [
    transfer("upload", "up", upload),
    transfer("download", "down", lambda ops, d: d.client.get("x")),
    Workload(
        name="small call: transpose, 3 KiB each way",
        section=ONE_CALL_SERVED,
        data=lambda scale: {"x": gaussian(1, 768)},
        on="own",
        prepare=over_tcp,
        ours=lambda ops, d: d.client.transpose(d.x),
        peers={"bare grpcio echo": bare_grpcio},
        target=0.75,
        handicap="The echo does no work. Our call also decodes, plans and runs an op.",
        reference=lambda d: d.x.ravel(),
        sample=lambda result, d: result.ravel(),
        error=absolute,
        tolerance=0,
    ),
]
