"""Where a client gets its token, and where it will send it. No test here makes a call."""

import pickle

import pytest

from tensorwire import TLS, AsyncClient, Client, InvalidArgumentError

LOCAL = [
    *("localhost:1", "LocalHost:1", "localhost", "127.0.0.1:1", "127.8.9.10:1", "[::1]:1"),
    *("dns:///localhost:1", "dns:127.0.0.1:1", "ipv4:127.0.0.1:1", "ipv6:[::1]:1"),
    *("unix:socket", "unix:///run/socket", "unix-abstract:socket"),
]
REMOTE = [
    *("server.test:1", "server", "192.0.2.1:1", "0.0.0.0:1", "[2001:db8::1]:1", "[::]:1"),
    *("127.0.0.1.test:1", "127.test:1", "localhost.test:1", "localhost:1@server.test:1"),
    *("dns:///server.test:1", "dns://127.0.0.1/server.test:1", "dns://192.0.2.1/localhost:1"),
    *("ipv4:127.0.0.1:1,192.0.2.1:1", "xds:///localhost:1"),
]
pytestmark = pytest.mark.parametrize("kind", [Client, AsyncClient])


@pytest.fixture(autouse=True)
def secrets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TEST_TOKEN", "open-sesame")
    monkeypatch.delenv("TEST_UNSET", raising=False)
    (tmp_path / "token").write_text("open-sesame\n")
    (tmp_path / "empty").write_text("\n")


@pytest.mark.parametrize(
    "token", [{"token": "open-sesame"}, {"token_file": "token"}, {"token_env": "TEST_TOKEN"}]
)
def test_a_token_stays_on_this_machine_unless_tls_is_given(kind, token):
    kind(LOCAL, **token)
    for address in REMOTE:
        for addresses in (address, [*LOCAL, address]):
            with pytest.raises(InvalidArgumentError, match=r"in the clear.*tls=False") as caught:
                kind(addresses, **token)
            assert repr(address) in str(caught.value)
            assert "open-sesame" not in str(caught.value)
    for tls in (True, TLS(), False):
        kind(REMOTE, tls=tls, **token)


def test_without_a_token_any_address_will_do(kind):
    assert type(kind(REMOTE)) is type(kind(REMOTE, token="")) is kind


def test_a_pickle_keeps_the_consent_to_send_it_in_the_clear(kind):
    client = kind(REMOTE, token_env="TEST_TOKEN", tls=False)
    assert type(pickle.loads(pickle.dumps(client))) is kind


@pytest.mark.parametrize(
    ("token", "message"),
    [
        ({"token_env": "TEST_UNSET"}, "no token in the variable 'TEST_UNSET'"),
        ({"token_file": "empty"}, "no token in the file 'empty'"),
        ({"token": "open-sesame", "token_file": "token"}, "only one of"),
        ({"token_file": 3}, "token_file must be text, got int"),
        ({"token": b"open-sesame"}, "token must be text, got bytes"),
    ],
)
def test_a_bad_source_is_named(kind, token, message):
    with pytest.raises(InvalidArgumentError, match=message):
        kind("127.0.0.1:1", **token)
