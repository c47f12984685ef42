"""``~`` in the paths that no shell has expanded."""

from pathlib import Path

import pytest

import tensorwire
from tensorwire.paths import user_path
from tests.support.servers import Server


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")  # Short enough to hold a socket.
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("TENSORWIRE_BACKEND", "numpy")
    monkeypatch.chdir(tmp_path_factory.mktemp("work"))
    return home


@pytest.mark.parametrize("folder", ["~/v", b"~/v", Path("~/v")])
def test_the_data_folder_of_a_private_server(home, folder):
    with tensorwire.local(data_dir=folder) as client:
        client.put("a", [1], persistent=True)
    assert (home / "v" / "a.npy").exists()
    assert list(Path().iterdir()) == []


def test_a_folder_that_is_really_named_so_needs_a_dot(home):
    Path("~/v").mkdir(parents=True)
    assert user_path("~/v") == home / "v"
    assert user_path(user_path("./~/v")) == Path.cwd() / "~" / "v"


def test_variables_sockets_and_certificates(home):
    (home / "token").write_text("open-sesame")
    with (
        Server(listen="unix:~/socket", env={"TENSORWIRE_TOKEN_FILE": "~/token"}),
        tensorwire.Client("unix:~/socket", token="open-sesame") as client,
    ):
        assert client.list_tensors() == []
        assert (home / "socket").is_socket()
    (home / "ca.pem").write_text("no certificate")
    with pytest.raises(tensorwire.InvalidArgumentError, match="ca must be PEM"):
        tensorwire.Client("127.0.0.1:1", tls=tensorwire.TLS(ca="~/ca.pem"))
