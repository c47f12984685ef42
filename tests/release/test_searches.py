"""Searches give the release's answers, bit for bit."""

import json

import pytest

from tests.release import RECORDED, searches
from tests.support.servers import Server

RELEASED = json.loads((RECORDED / "searches.json").read_text())


@pytest.fixture(scope="module", params=["numpy", "numba"])
def searcher(request):
    with Server(backend=request.param) as server, server.client() as client:
        yield client


@pytest.mark.parametrize("case", searches.CASES)
def test_the_bits_of_every_answer(searcher, case):
    """Both back ends give the bits that the release's Numba gave on a CPU without FMA."""
    assert searches.CASES[case](searcher) == RELEASED[case]
