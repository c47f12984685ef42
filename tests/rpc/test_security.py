"""The token, TLS, and the rule for addresses. Nothing here listens beyond loopback."""

import asyncio
import json
import subprocess
import sys
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
import trustme
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import tensorwire
from tensorwire.v1 import compute_pb2
from tensorwire.wire.schema import METHODS
from tensorwire_server.rpc import security
from tensorwire_server.rpc.addresses import Address
from tensorwire_server.settings import StartupError
from tests.support.servers import clean_environment
from tests.support.service import SERVING, Watched, health, plaintext, refusal, refused_start

TOKEN = "open-sesame-4711"
# Large enough to go as a stream.
LARGE = np.arange(400_000, dtype=np.float32)


def settings(**given):
    names = "token", "tokens", "tls_cert", "tls_key", "tls_client_ca", "allow_anonymous"
    return SimpleNamespace(**dict.fromkeys(names) | given)


def through_sync(server, **options):
    with server.client(**options) as client:
        return client.max_abs(LARGE)


def through_async(server, **options):
    async def call():
        async with tensorwire.AsyncClient(server.address, **options) as client:
            return await client.max_abs(LARGE)

    return asyncio.run(call())


both_clients = pytest.mark.parametrize("call", [through_sync, through_async])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """An authority with a server's and a client's certificate, and a stranger's of each."""
    folder = tmp_path_factory.mktemp("secrets")
    blobs = {}
    for prefix, authority in (("", trustme.CA()), ("strange_", trustme.CA())):
        blobs[f"{prefix}ca"] = authority.cert_pem
        for holder, name in (("server", "127.0.0.1"), ("client", "client.test")):
            issued = authority.issue_cert(name)
            blobs[f"{prefix}{holder}_cert"] = issued.cert_chain_pems[0]
            blobs[f"{prefix}{holder}_key"] = issued.private_key_pem
    for name, blob in blobs.items():
        blob.write_to_path(folder / name)
    (folder / "token").write_text(f"{TOKEN}\n")
    return SimpleNamespace(**{path.name: path for path in folder.iterdir()})


@pytest.fixture(scope="module")
def guarded(files):
    with Watched("--token-file", files.token, "--log-level=debug") as server:
        yield server
    assert "open-sesame" not in server.log


@pytest.fixture(scope="module")
def encrypted(files):
    tls = "--tls-cert", files.server_cert, "--tls-key", files.server_key
    with Watched(*tls, env={"TENSORWIRE_TOKEN": TOKEN}) as server:
        yield server


@pytest.fixture(scope="module")
def mutual(files):
    tls = "--tls-cert", files.server_cert, "--tls-key", files.server_key
    more = "--tls-client-ca", files.ca, "--health-listen=127.0.0.1:0", "--log-format=json"
    with Watched(*tls, *more) as server:
        yield server
    # Failed handshakes included.
    assert all(json.loads(line) for line in server.lines)


@both_clients
def test_only_the_right_token_is_served(guarded, call):
    assert call(guarded, token=TOKEN) == LARGE[-1]
    for token, text in ((None, "needs a bearer"), (TOKEN[:-1], "wrong"), (TOKEN + "1", "wrong")):
        with pytest.raises(tensorwire.UnauthenticatedError, match=text):
            call(guarded, token=token)


def test_every_rpc_needs_the_token_and_health_does_not(guarded):
    for path in (*(method.path for method in METHODS.values()), "/no.Such/Method"):
        with refusal("UNAUTHENTICATED", "UNAUTHENTICATED"):
            guarded.raw.unary_unary(path)(b"")
    assert guarded.metric("calls_total", op="other", status="UNAUTHENTICATED") >= 1
    assert health(guarded.raw) == SERVING


def test_reflection_needs_the_token(guarded):
    def ask(*metadata):
        stub = reflection_pb2_grpc.ServerReflectionStub(guarded.raw)
        question = reflection_pb2.ServerReflectionRequest(list_services="")
        return list(stub.ServerReflectionInfo(iter([question]), metadata=metadata))

    assert ask(("authorization", f"bearer {TOKEN}"))[0].list_services_response.service
    with refusal("UNAUTHENTICATED", "UNAUTHENTICATED"):
        ask()


@pytest.mark.parametrize("header", [TOKEN, f"Basic {TOKEN}", "Bearer", "Bearer "])
def test_other_forms_of_the_header_are_refused(guarded, header):
    request = compute_pb2.GetServerInfoRequest()
    with refusal("UNAUTHENTICATED", "UNAUTHENTICATED"):
        guarded.compute.GetServerInfo(request, metadata=[("authorization", header)])


def handshake_fails(server, ca, key=None, cert=None):
    pems = (path and path.read_bytes() for path in (ca, key, cert))
    options = [("grpc.enable_http_proxy", 0)]
    credentials = grpc.ssl_channel_credentials(*pems)
    with (
        grpc.secure_channel(server.address, credentials, options) as channel,
        refusal("UNAVAILABLE", None),
    ):
        health(channel)


@both_clients
def test_tls(encrypted, files, call):
    assert call(encrypted, token=TOKEN, tls=tensorwire.TLS(ca=files.ca)) == LARGE[-1]
    with pytest.raises(tensorwire.UnauthenticatedError):
        call(encrypted, tls=tensorwire.TLS(ca=files.ca))
    # The system's authorities do not know this one.
    with pytest.raises(tensorwire.UnavailableError, match=encrypted.address):
        call(encrypted, token=TOKEN, tls=True)


def test_a_tls_port_serves_no_plaintext(encrypted):
    with refusal("UNAVAILABLE", None):
        health(encrypted.raw)


@both_clients
def test_mutual_tls(mutual, files, call):
    tls = tensorwire.TLS(files.ca, files.client_cert, files.client_key.read_bytes())
    assert call(mutual, tls=tls) == LARGE[-1]


def test_mutual_tls_needs_a_certificate_from_its_authority(mutual, files):
    handshake_fails(mutual, files.ca)
    handshake_fails(mutual, files.ca, files.strange_client_key, files.strange_client_cert)
    handshake_fails(mutual, files.strange_ca, files.client_key, files.client_cert)


def test_the_health_port_is_plaintext_and_serves_nothing_else(mutual):
    with plaintext(mutual.address_of("health")) as channel:
        assert health(channel) == SERVING
        with refusal("UNIMPLEMENTED", None):
            channel.unary_unary(METHODS["get_server_info"].path)(b"")


def test_the_command_line_has_the_token_and_mutual_tls(encrypted, mutual, files):
    def run(server, *flags):
        command = "list", "--server", server.address, "--tls-ca", files.ca, *flags
        command = [sys.executable, "-m", "tensorwire.cli", *map(str, command)]
        subprocess.run(command, env=clean_environment(), check=True)
        assert server.metric("calls_total", op="list_tensors", status="OK") == 1

    run(encrypted, "--token-file", files.token)
    run(mutual, "--tls-client-cert", files.client_cert, "--tls-client-key", files.client_key)


def test_bad_tls_files_are_named(files):
    pair = {"tls_cert": files.server_cert, "tls_key": files.server_key}
    for given, text in (
        ({"tls_cert": files.server_cert}, "both --tls-cert and --tls-key"),
        ({"tls_client_ca": files.ca}, "both --tls-cert and --tls-key"),
        (pair | {"tls_key": files.client_key}, "client_key must be a PEM certificate and its"),
        (pair | {"tls_client_ca": files.token}, "token must hold PEM certificates"),
    ):
        with pytest.raises(StartupError, match=text):
            security.credentials(settings(**given))


@pytest.mark.parametrize("text", ["0.0.0.0:1", "[::]:1", "192.0.2.1:1", "localhost.example:1"])
def test_an_address_beyond_loopback_needs_a_guard(text):
    address = Address.parse("--listen", text)
    for unguarded in ({}, {"tls_cert": "c", "tls_key": "k"}):
        with pytest.raises(StartupError, match=r"TENSORWIRE_TOKEN.*--allow-anonymous"):
            security.check_exposure(address, settings(**unguarded))
    for guard in ("token", "tokens", "tls_client_ca", "allow_anonymous"):
        security.check_exposure(address, settings(**{guard: "given"}))


@pytest.mark.parametrize("text", ["127.0.0.1:1", "127.8.9.1:0", "[::1]:1", "localhost:1", "unix:s"])
def test_a_local_address_needs_none(text):
    address = Address.parse("--listen", text)
    security.check_exposure(address, settings())
    assert (address.is_local, str(address)) == (True, text)


def test_the_server_refuses_such_an_address_at_start(files):
    # Half of a TLS setting stops it a step later, so even a broken guard would bind nothing.
    message = refused_start("--listen=0.0.0.0:0", "--tls-cert", files.ca, TENSORWIRE_TOKEN="")
    assert "0.0.0.0:0 is open to other machines" in message
