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
    recording = searcher.info().backend
    if recording == "numba" and not searches.has_fma():
        recording = "numba without FMA"
    assert searches.CASES[case](searcher) == RELEASED[f"{recording}, {case}"]
