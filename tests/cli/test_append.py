"""`tensorwire append` leaves it to the server to tell a new name from one that did not load."""

from pathlib import Path

import numpy as np
import pytest


@pytest.mark.parametrize(("fault", "cause"), [("too large", "limit is"), ("damaged", "cut short")])
def test_a_file_that_does_not_load_is_kept(cli, monkeypatch, fault, cause):
    np.save("big.npy", np.ones((4096, 512)))
    np.save("row.npy", np.ones((1, 512)))
    cli.ok("put docs big.npy --data-dir d")
    file = Path("d/docs.npy")
    if fault == "damaged":
        file.write_bytes(file.read_bytes()[:-1])
    else:
        monkeypatch.setenv("TENSORWIRE_MEMORY_LIMIT", "4KB")
    before = file.read_bytes()
    status, _, error = cli.call("append docs row.npy --data-dir d")
    assert (status, file.read_bytes() == before) == (1, True)
    assert cause in error


def test_a_new_name_outlasts_the_private_server(cli):
    np.save("row.npy", np.ones((1, 2)))
    for _ in range(2):
        cli.ok("append docs row.npy --data-dir d")
    assert np.load("d/docs.npy").shape == (2, 2)
