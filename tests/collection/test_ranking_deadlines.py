"""Each loop that a caller can make long is cancelled in its first turn, and takes no second."""

import numpy as np
import pytest

from tensorwire_server.collection.ranking import boosts, groups, rounds
from tensorwire_server.collection.text import postings, segments
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.cancellation import CallCancelledError, Cancellation
from tests.collection.ranking import client_on

ROWS, QUERIES = 2000, np.zeros((9, 1))
VOTES = {"field": "votes", "weight": 1}
WORDS = {"field": "text", "match": ["a"] * len(QUERIES), "weight": 1}
NO_WORDS = {"$or": [{"text": {"$match": "?" * count}} for count in range(9)]}
# A function that each turn calls, and a call that makes many turns.
LOOPS = {
    "pieces of text": (segments, "split", lambda docs: docs.keyword_search("text", "a", 1)),
    "texts of a boost": (boosts, "query_words", lambda docs: docs.search(QUERIES, 1, boost=WORDS)),
    "queries": (rounds.Ranker, "_rounds", lambda docs: docs.search(QUERIES, 1, offset=1)),
    "rounds": (rounds.Ranker, "_kept", lambda docs: docs.search([0], 1, boost=VOTES)),
    "tests of a filter": (postings, "listed", lambda docs: docs.count(where=NO_WORDS)),
    "pieces of groups": (groups.pc, "index_in", lambda docs: docs.search([0], 2, group_by="text")),
    "pieces of a facet": (groups, "_comparable", lambda docs: docs.facet("text")),
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_long_loop_stops_with_its_call(loop, monkeypatch):
    owner, name, ask = LOOPS[loop]
    turn, turns, cancellation = getattr(owner, name), [], Cancellation()

    def cancelling(*arguments, **options):
        turns.append(turn(*arguments, **options))
        cancellation.cancel()
        return turns[-1]

    with client_on(Backend("numpy", 1)) as client:
        docs, run, numbers = client.create_collection("long", 1), client.engine.run, np.arange(ROWS)
        fields = {"votes": 2 * numbers**2, "text": ["a" * 1000] * ROWS}
        docs.upsert(numbers, numbers[:, None].astype(float), fields=fields)
        monkeypatch.setattr(owner, name, cancelling)
        with monkeypatch.context() as patch:
            patch.setattr(client.engine, "run", lambda call: run(call, cancellation))
            with pytest.raises(CallCancelledError):
                ask(docs)
        assert len(turns) == 1
        ask(docs)
        assert len(turns) > 3
