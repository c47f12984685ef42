"""Every name, signature, flag, variable and metric of the release's manual is still as it was,
but for what the changelog lists."""

import json
import re

import pytest

from tests.release import RECORDED, ROOT
from tests.release.interface import PARTS, REQUIRES

RELEASED = json.loads((RECORDED / "interface.json").read_text())
NEED_EXTRAS = ("torch", "langchain")
# A pattern for the "name: fact" that no longer holds, and the changelog's words about it.
CHANGED = {
    r"(\w+\.)?cos_sim(_grad)?: min_squared_norm=1e-08": "pass `min_squared_norm=1e-8`",
    r"\w+\.quantize: strict=False": "pass `strict=False`",
    r"\w+\.create_collection: dtype='float32'": 'Pass `dtype="float32"`',
    r"tensorwire collection create --dtype: defaults to float32": 'Pass `dtype="float32"`',
    r"TensorwireVectorStore: metric='cosine'": "Leave `metric` out",
    r"PermissionDeniedError: is a UnauthenticatedError": "no longer an `UnauthenticatedError`",
}


def broken_promises(released, today):
    for name, line in released.items():
        facts = today.get(name, [])
        required = [set(fact.split()) for fact in facts if fact.startswith(REQUIRES)]
        for fact in line.split("; "):
            if fact not in facts and not any(each <= set(fact.split()) for each in required):
                yield f"{name}: {fact}"


@pytest.mark.parametrize(
    "part",
    [pytest.param(part, marks=[pytest.mark.slow] * (part in NEED_EXTRAS)) for part in RELEASED],
)
def test_the_interface_only_grows(part):
    broken = broken_promises(RELEASED[part], PARTS[part]())
    assert [fact for fact in broken if not any(re.fullmatch(each, fact) for each in CHANGED)] == []


def test_the_changelog_lists_each_change():
    changelog = (ROOT / "CHANGELOG.md").read_text()
    assert [words for words in CHANGED.values() if words not in changelog] == []


def test_a_requirement_may_go_and_nothing_else_may():
    released = {"f": "requires x y; k=1", "g": "requires x", "h": "exists"}
    today = {"f": ["requires x", "k=2"], "g": ["requires x y"]}
    assert list(broken_promises(released, today)) == ["f: k=1", "g: requires x", "h: exists"]
