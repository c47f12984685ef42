"""docs/protocol.md is true."""

import re

import pytest

from tensorwire import PermissionDeniedError, Reason, TensorwireError
from tests.shipping.commands import ROOT, run
from tests.support.servers import Server

PAGE = (ROOT / "docs/protocol.md").read_text("utf-8")


def test_every_reason_is_listed_with_a_status_in_use():
    listed = dict(re.findall(r"^\| `([A-Z_]+)` \| `([A-Z_]+)` \|", PAGE, re.MULTILINE))
    kinds = *TensorwireError.__subclasses__(), PermissionDeniedError
    defaults = {kind.default_reason: kind.code for kind in kinds}
    assert listed.keys() == set(Reason)
    assert set(listed.values()) == set(defaults.values())
    assert defaults.items() <= listed.items()


@pytest.mark.slow
def test_the_commands_print_what_is_shown():
    scripts, shown = (re.findall(f"```{kind}\n(.*?)```", PAGE, re.S) for kind in ("sh", "text"))
    assert len(scripts) == len(shown) > 0
    token = {"TENSORWIRE_TOKEN": "page-token"}
    with Server(env=token) as server:
        env = token | {"TENSORWIRE_SERVER": server.address}
        assert run("sh", "-ec", "".join(scripts), env=env) == "".join(shown)
