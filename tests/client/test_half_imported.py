"""Arrow imports pandas on first use, so other threads may meet a module that is still empty."""

import sys
from types import ModuleType

from tensorwire import frames
from tensorwire.collection import columns


def test_a_library_that_another_thread_is_importing_is_not_relied_on(monkeypatch):
    for name in ("pandas", "polars"):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    assert frames.from_polars(["a"]) == ["a"]
    assert [columns._word(kind) for kind in (str, type(None))] == ["string", "null"]
