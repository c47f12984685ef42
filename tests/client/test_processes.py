"""A client in other processes: pickled, and after a fork."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import trustme

from tensorwire import TLS, AsyncClient, Client, DeadlineExceededError
from tests.support.servers import Server, clean_environment

TOKEN = "open-sesame-4711"
both_kinds = pytest.mark.parametrize("kind", [Client, AsyncClient])


@pytest.fixture(scope="module")
def server():
    with Server(env={"TENSORWIRE_TOKEN": TOKEN}) as server:
        yield server


@pytest.mark.parametrize(
    "program",
    [
        "pool fork",
        "pool spawn",
        "pre_forking",
        "pre_forking_with_asyncio",
        "in_flight hooks",
        "in_flight no-hooks",
        "connected_with_asyncio",
        "private_server",
        pytest.param("data_loader fork", marks=pytest.mark.slow),
        pytest.param("data_loader spawn", marks=pytest.mark.slow),
    ],
)
def test_program(server, program):
    name, *arguments = program.split()
    subprocess.run(
        [sys.executable, "-m", "tests.client.forking", name, server.address, *arguments],
        cwd=Path(__file__).parents[2],
        env=clean_environment(TEST_TOKEN=TOKEN),
        timeout=200,
        check=True,
    )


def test_a_pickle_refers_to_the_secrets_and_works_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TEST_TOKEN", TOKEN)
    Path("token").write_text(f"{TOKEN}\n")
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path("both")
    flags = "--tls-cert=both", "--tls-key=both", "--tls-client-ca=ca", "--token-file=token"
    tls = TLS(authority.cert_pem.bytes(), "both", "both")
    with Server(*flags) as server:
        for reference in ({"token_file": "token"}, {"token_env": "TEST_TOKEN"}):
            monkeypatch.chdir(tmp_path)
            with server.client(tls=tls, **reference) as client:
                pickled = pickle.dumps(client.create_collection("c", 1, exist_ok=True))
            assert TOKEN.encode() not in pickled
            assert b"PRIVATE KEY" not in pickled
            monkeypatch.chdir(tmp_path.parent)
            assert pickle.loads(pickled).count() == 0


def test_a_pickle_keeps_the_timeout(server):
    twin = pickle.loads(pickle.dumps(server.client(timeout=0)))
    with pytest.raises(DeadlineExceededError):
        twin.info()


@both_kinds
def test_a_pipeline_is_not_pickled(kind):
    """Unlike pickle itself, cloudpickle could take all that it refers to, and so the token."""
    pipeline = kind("127.0.0.1:1", token=TOKEN).pipeline()
    for holder in (pipeline, pipeline.max_abs([1.0])):
        with pytest.raises(TypeError, match="cannot pickle a pipeline"):
            pickle.dumps(holder)


@both_kinds
def test_a_literal_secret_is_copied_but_never_pickled(kind, tmp_path):
    issued = trustme.CA().issue_cert("client.test")
    issued.private_key_pem.write_to_path(tmp_path / "key")
    with_key = TLS(cert=issued.cert_chain_pems[0].bytes(), key=issued.private_key_pem.bytes())
    within_cert = TLS(cert=issued.private_key_and_cert_chain_pem.bytes(), key=tmp_path / "key")
    for holder, advice in (
        (kind("127.0.0.1:1", token=TOKEN), "given token=.* token_file= or token_env="),
        (kind("127.0.0.1:1", tls=with_key), "give key= the path"),
        (kind("127.0.0.1:1", tls=within_cert), "give key= the path"),
        (with_key, "give key= the path"),
    ):
        with pytest.raises(TypeError, match=advice):
            pickle.dumps(holder)
        assert copy.copy(holder) is copy.deepcopy(holder) is holder
