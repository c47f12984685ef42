import pytest

from tensorwire_server.ops.search.cpu.tree import costs


@pytest.fixture
def no_tree(monkeypatch):
    """For tests of the scan, which a tree would stand in for where there are few features."""
    monkeypatch.setattr(costs, "suits", lambda search: False)
