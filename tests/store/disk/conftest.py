import pytest

from tensorwire_server.store.disk import reserve


@pytest.fixture(autouse=True)
def no_reserve(monkeypatch):
    """The simulator would follow each of its sectors. tests/store/test_full_disk.py has one."""
    monkeypatch.setattr(reserve, "RESERVE_BYTES", 0)


@pytest.fixture(autouse=True)
def no_real_syncs(monkeypatch):
    """Only the simulator loses power here, and it has syncs of its own."""
    monkeypatch.setattr("os.fsync", lambda fd: None)
