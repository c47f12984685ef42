"""docs/protocol.md lists every reason. tests/test_docs.py runs its commands."""

import re

from tensorwire import PermissionDeniedError, Reason, TensorwireError
from tests.shipping.commands import ROOT

PAGE = (ROOT / "docs/protocol.md").read_text("utf-8")


def test_every_reason_is_listed_with_a_status_in_use():
    listed = dict(re.findall(r"^\| `([A-Z_]+)` \| `([A-Z_]+)` \|", PAGE, re.MULTILINE))
    kinds = *TensorwireError.__subclasses__(), PermissionDeniedError
    defaults = {kind.default_reason: kind.code for kind in kinds}
    assert listed.keys() == set(Reason)
    assert set(listed.values()) == set(defaults.values())
    assert defaults.items() <= listed.items()
