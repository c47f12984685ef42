"""Flags and variables, the page that lists them, and ports that cannot be had."""

import dataclasses
import re
import socket

import click
import pytest
from click.testing import CliRunner

from tensorwire_server import main as command
from tensorwire_server.rpc.addresses import Address
from tensorwire_server.settings import Settings, StartupError
from tests.support.servers import Server, clean_environment
from tests.support.service import ROOT, SERVING, health, refused_start

OPTIONS = {p.opts[0]: p for p in command.main.params if p.expose_value and not p.hidden}


def parsed(*arguments):
    return command.main.make_context("tensorwire-server", list(arguments)).params


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setattr("os.environ", variables := clean_environment())
    return variables


@pytest.mark.parametrize("flag", [flag for flag in OPTIONS if flag != "--check"])
def test_every_flag_is_a_variable(flag, environment, tmp_path):
    """`--check` is a command, which no environment should turn a server into."""
    option, default = OPTIONS[flag], parsed()
    if isinstance(option.type, click.Choice):
        value = option.type.choices[-1]
    elif isinstance(option.type, click.Path):
        value = __file__ if option.type.file_okay else str(tmp_path)
    else:
        value = "1" if option.is_flag else "7"
    by_flag = parsed(flag if option.is_flag else f"{flag}={value}")
    environment["TENSORWIRE_" + flag[2:].replace("-", "_").upper()] = value
    assert parsed() == by_flag != default


def test_every_setting_has_a_flag():
    assert {field.name for field in dataclasses.fields(Settings)} - set(parsed()) == {"token"}


def test_the_page_lists_every_flag_with_its_default():
    page = (ROOT / "docs/operations.md").read_text("utf-8")
    rows = dict(re.findall(r"^\| `(--[\w-]+)` \| ([^|]+) \|", page, re.MULTILINE))
    assert rows.keys() == OPTIONS.keys()
    defaults = parsed()
    for flag, text in rows.items():
        default = defaults[OPTIONS[flag].name]
        if default is None or default is False:
            assert "`" not in text, flag
        else:
            assert parsed(f"{flag}={text.strip('`')}") == defaults, flag


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("1", 1), ("2GiB", 2 << 30), ("1.5 kb", 1500), ("512Mi", 512 << 20), ("3G", 3 * 10**9)],
)
def test_sizes(text, nbytes):
    assert parsed(f"--memory-limit={text}")["memory_limit"] == nbytes


@pytest.mark.parametrize(
    "argument",
    [
        *(f"--memory-limit={text}" for text in ("0", "-1", "lots", "2XB", "0.1", "9" * 400)),
        *("--stall-timeout=nan", "--grace-period=-1", "--grace-period=soon", "--threads=0"),
    ],
)
def test_a_bad_value_is_named(argument):
    flag, value = argument.split("=")
    result = CliRunner().invoke(command.main, [argument])
    assert result.exit_code == 2
    assert re.search(f"{flag}.*{value}", result.output)


@pytest.mark.parametrize("text", ["50051", ":1", "host", "host:99999", "::1:80", "http://a:1"])
def test_a_bad_address_is_named(text):
    with pytest.raises(StartupError, match=f"--listen must be host:port or unix:path, got '{text}"):
        Address.parse("--listen", text)


def test_an_empty_token_file_is_no_way_to_turn_the_token_off(tmp_path):
    (tmp_path / "token").write_text("\n")
    assert "token must hold one line" in refused_start("--token-file", tmp_path / "token")


@pytest.mark.parametrize("flag", ["--listen", "--metrics-listen"])
def test_a_port_in_use_is_a_start_up_error(flag):
    with Server() as server, server.channel() as channel:
        assert f"cannot listen on {server.address}" in refused_start(flag, server.address)
        assert health(channel) == SERVING


def test_a_socket_in_use_is_left_to_its_owner(tmp_path):
    path = tmp_path / "socket"
    with socket.socket(socket.AF_UNIX) as owner:
        owner.bind(str(path))
        owner.listen()
        inode = path.stat().st_ino
        assert f"cannot listen on unix:{path}" in refused_start(f"--health-listen=unix:{path}")
        assert path.stat().st_ino == inode
