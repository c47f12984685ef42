import pytest

from tensorwire_server.store.disk import reserve


@pytest.fixture(autouse=True)
def no_reserve(monkeypatch):
    """The simulator would follow each of its sectors. tests/store/test_full_disk.py has one."""
    monkeypatch.setattr(reserve, "RESERVE_BYTES", 0)
