"""The ``health`` command, for a container's health check."""

import os
import re

import click

from tensorwire.cli.flags import Command
from tensorwire.cli.problem import CommandError
from tensorwire.cli.server import Server, probe_flags

DEFAULT_ADDRESS = "127.0.0.1:50051"
DEFAULT_TIMEOUT = 5.0


@click.command(cls=Command)
@probe_flags
@click.option("--liveness", is_flag=True, help="Ignore how far a replica lags behind its writer.")
def health(server: Server, liveness: bool) -> None:
    """Exit with 0 if the server is SERVING, and otherwise with 1.

    Without --server it asks the server that this environment describes: at
    TENSORWIRE_HEALTH_LISTEN, or TENSORWIRE_LISTEN, or 127.0.0.1:50051. It needs no token.
    """
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    from tensorwire.channels import addresses, credentials, open_channel

    address, tls = server.address, server.credentials()
    if address is None:
        plaintext = os.environ.get("TENSORWIRE_HEALTH_LISTEN")
        listening = plaintext or os.environ.get("TENSORWIRE_LISTEN") or DEFAULT_ADDRESS
        address = re.sub(r"^(0\.0\.0\.0|\[::\]|):", "127.0.0.1:", listening)
        tls = False if plaintext else tls
    with open_channel(grpc, addresses(address)[0], credentials(tls)) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check  # type: ignore[attr-defined]
        request = health_pb2.HealthCheckRequest(service="liveness" if liveness else "")
        try:
            reply = check(request, server.timeout or DEFAULT_TIMEOUT)
        except grpc.RpcError as error:
            raise CommandError(
                f"no answer from the server at {address}: {error.details()}"
            ) from None
    status = health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)
    if status != "SERVING":
        raise CommandError(f"the server at {address} is {status}")
    click.echo(status)
