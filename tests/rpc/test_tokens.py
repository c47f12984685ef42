"""The ``--tokens`` file: reading it, reading it again, and the command that writes its entries."""

import hashlib
import signal
import threading
import tomllib

import pytest

import tensorwire
from tensorwire.cli.app import run
from tensorwire_server.core.caller import Caller
from tensorwire_server.rpc import tokens as module
from tensorwire_server.rpc.tokens import Tokens
from tensorwire_server.settings import StartupError
from tests.support.servers import Server, eventually
from tests.support.service import refused_start
from tests.support.tokens import digest_of, entry, token_of

GOOD = entry("a", "read")
SECRET = token_of("a")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tokens.toml"


def caller(tokens, token):
    return tokens.caller([("authorization", f"Bearer {token}")])


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (f"{SECRET}\n", "line 1"),
        (f'a = "{SECRET}"', "must be a table"),
        (GOOD + GOOD, "twice"),
        (GOOD + GOOD.replace("[a]", "[b]"), "'b' has the same token as 'a'"),
        (GOOD + entry("owner", "read"), r"'owner' has the same token as '\(unrestricted\)'"),
        (GOOD.replace(digest_of("a"), SECRET), "sha256 of 'a' must be"),
        (GOOD.replace(digest_of("a"), hashlib.sha256().hexdigest()), "an empty token"),
        ('[a]\nrole = "read"', "sha256 of 'a' must be"),
        (GOOD.replace('role = "read"', ""), "role of 'a' must be"),
        (entry("a", SECRET), "role of 'a' must be"),
        (GOOD + 'prefx = "team."', "only the keys"),
        (GOOD + f'token = "{SECRET}"', "only the keys"),
        (GOOD + 'prefix = ""', "prefix of 'a' must be"),
        (GOOD + 'prefix = "team.*"', "prefix of 'a' must be"),
        (GOOD + 'prefix = ["x", "y"]', "prefix of 'a' must be"),
        ("a = " + "[" * 5000, "recursion"),
    ],
    ids=range(16),
)
def test_a_bad_file_is_refused_by_cause_and_no_token_is_quoted(file, text, problem):
    file.write_text(text)
    with pytest.raises(StartupError, match=f"{file}: .*{problem}") as caught:
        Tokens(token_of("owner"), file)
    assert token_of("") not in str(caught.value)


def test_a_file_as_windows_saves_it_is_read(file):
    text = entry("a", "write", "x.").replace(digest_of("a"), digest_of("a").upper())
    file.write_text(text, "utf-8-sig", newline="\r\n")
    assert caller(Tokens(None, file), SECRET) == Caller("a", may_write=True, prefix="x.")


def test_the_digest_is_no_token(file):
    file.write_text(GOOD)
    with pytest.raises(tensorwire.UnauthenticatedError, match="wrong"):
        caller(Tokens(None, file), digest_of("a"))


def test_a_bad_file_stops_the_start(file):
    file.write_text(entry("a", "admin"))
    assert "role of 'a' must be" in refused_start("--tokens", file)


def test_sighup_puts_a_good_file_in_force_and_a_bad_one_changes_nothing(file):
    def reload(expected):
        seen = len(server.log)
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: expected in server.log[seen:])

    def may(client):
        try:
            client.info()
            client.put("x", [1.0])
        except tensorwire.PermissionDeniedError:
            return "read"
        except tensorwire.UnauthenticatedError:
            return "nothing"
        return "write"

    file.write_text(entry("a", "write") + entry("b", "read"))
    with (
        Server("--tokens", file, "--log-level=debug") as server,
        server.client(token=token_of("a")) as a,
        server.client(token=token_of("b")) as b,
        server.client(token=token_of("c")) as c,
        server.client() as anonymous,
    ):
        assert [*map(may, (a, b, c, anonymous))] == ["write", "read", "nothing", "nothing"]

        file.write_text(entry("b", "write") + entry("c", "read"))
        reload(f"tokens in {file}: 2")
        assert [*map(may, (a, b, c))] == ["nothing", "write", "read"]

        file.write_text(entry("a", "write") + entry("b", token_of("b")))
        reload("the old tokens stay in force")
        file.unlink()
        reload("the old tokens stay in force")
        assert [*map(may, (a, b, c))] == ["nothing", "write", "read"]

        file.write_text("")
        reload(f"tokens in {file}: 0")
        assert {*map(may, (a, b, c, anonymous))} == {"nothing"}
    assert token_of("") not in server.log


def test_the_log_tells_of_new_tokens_only_once_they_are_in_force(file, monkeypatch):
    file.write_text("")
    tokens, seen = Tokens(None, file), []
    file.write_text(GOOD)
    monkeypatch.setattr(module.log, "info", lambda *_: seen.append(caller(tokens, SECRET).label))
    tokens.reload()
    assert seen == ["a"]


def test_a_slow_reload_does_not_undo_a_later_one(file, monkeypatch):
    file.write_text(GOOD)
    tokens, parse = Tokens(None, file), module._entry
    later = threading.Thread(target=tokens.reload)

    def revoke_meanwhile(*arguments):
        file.write_text("")
        later.start()
        later.join(0.2)  # It has to wait for this one, and gets the chance not to.
        return parse(*arguments)

    monkeypatch.setattr(module, "_entry", revoke_meanwhile)
    tokens.reload()
    later.join()
    with pytest.raises(tensorwire.UnauthenticatedError, match="wrong"):
        caller(tokens, SECRET)


def test_the_command_makes_new_tokens_whose_entries_add_up_to_a_file(file, capsys):
    text, made = GOOD.strip(), []
    for line in ("team --role write --prefix team.", "ci.nightly --role read"):
        assert run(["token", *line.split()]) == 0
        out, err = capsys.readouterr()
        text += out
        made.append(err.strip())
    file.write_text(text)
    assert list(tomllib.loads(text)) == ["a", "team", "ci.nightly"]
    assert [caller(Tokens(None, file), token) for token in made] == [
        Caller("team", may_write=True, prefix="team."),
        Caller("ci.nightly", may_write=False),
    ]
    assert not any(token in text for token in made)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["a"], "--role"),
        (["a", "--role=admin"], "--role"),
        (['a"]\n[b', "--role=read"], "LABEL"),
        (["a", "--role=read", "--prefix="], "--prefix"),
        (["a", "--role=read", "--prefix=a*"], "--prefix"),
    ],
)
def test_the_command_prints_no_entry_that_the_server_would_refuse(capsys, arguments, problem):
    assert run(["token", *arguments]) == 2
    out, err = capsys.readouterr()
    assert (out, problem in err) == ("", True)
