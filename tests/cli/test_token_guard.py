"""The command line sends no token in the clear unless told to. No test here makes a call."""

from pathlib import Path

import pytest

import tensorwire


@pytest.fixture(autouse=True)
def no_call(monkeypatch):
    def list_tensors(client, timeout):
        raise tensorwire.UnavailableError("the call would be made")

    monkeypatch.setattr(tensorwire.Client, "list_tensors", list_tensors)


@pytest.mark.parametrize("source", ["", "--token-file token"])
def test_a_token_needs_tls_or_no_tls_beyond_this_machine(cli, monkeypatch, source):
    Path("token").write_text("open-sesame")
    command = f"list --server server.test:1 {source}"
    if not source:
        assert cli.error(command) == "the call would be made"
        monkeypatch.setenv("TENSORWIRE_TOKEN", "open-sesame")
    assert cli.error(command) == (
        "the token would travel in the clear to 'server.test:1'; "
        "pass --tls or --tls-ca, or --no-tls on a network that you trust"
    )
    for allowed in ("--tls", "--no-tls", "--server 127.0.0.1:1", "--server unix:socket"):
        assert cli.error(f"{command} {allowed}") == "the call would be made"
    monkeypatch.setenv("TENSORWIRE_TLS", "0")
    assert cli.error(command) == "the call would be made"
