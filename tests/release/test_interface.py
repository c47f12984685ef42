"""Every name, signature, flag, variable and metric of the release is still there, unchanged."""

import json

import pytest

from tests.release import RECORDED
from tests.release.interface import PARTS

RELEASED = json.loads((RECORDED / "interface.json").read_text())


@pytest.mark.parametrize(
    "part", [pytest.param(part, marks=[pytest.mark.slow] * (part == "torch")) for part in RELEASED]
)
def test_the_interface_only_grows(part):
    today = set(PARTS[part]())
    assert [fact for fact in RELEASED[part] if fact not in today] == []
