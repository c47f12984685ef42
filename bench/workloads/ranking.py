"""Boosts, groups and keywords, on sentences and their embeddings. Queries come one at a time.

Each contender gives row numbers, and the check compares their exact scores with the true best.
"""

import datetime
import re
from collections import Counter
from functools import cache, partial

import numpy as np

import tensorwire
from bench import embeddings, lance
from bench.contenders import SETTINGS
from bench.data import sentence_embeddings
from bench.embeddings import HELD_OUT
from bench.workload import ALONE, Data, Timed, Workload, absolute
from bench.workloads.collections import warmed_up
from bench.workloads.search import WARM_UPS

QUERIES, K, GROUP_ROWS = 16, 10, 20
PLAIN = "our plain search"
NOW, HALF_LIFE = datetime.datetime(2026, 1, 1), datetime.timedelta(days=30)
# A query's 10th and 100th nearest rows are about 0.1 apart, so these boosts change most answers.
WEIGHT, MATCH_WEIGHT = 0.1, 0.3
_WORD = re.compile("[a-z0-9]+")


@cache
def data():
    rows, texts, rng = sentence_embeddings(), embeddings.sentences(), np.random.default_rng(4)
    corpus = rows[HELD_OUT:]
    ages = (rng.random(len(corpus)) * 365 * 86_400).astype("timedelta64[s]")
    # The chunks of a document are alike: a group is rows with the same nearest of some centres.
    topics = (corpus @ corpus[:256].T).argmax(axis=1)
    fields = {
        "text": texts[HELD_OUT:],
        "votes": rng.random(len(corpus)),
        "day": np.datetime64(NOW) - ages,
        "source": (topics.argsort(kind="stable").argsort() // GROUP_ROWS).astype(str),
    }
    asked = {"queries": rows[:QUERIES], "words": texts[:QUERIES]}
    return {"corpus": corpus, "fields": fields, **asked}


def filled(client, d):
    docs = client.create_collection("docs", d.corpus.shape[1], metric="cosine")
    docs.upsert(np.arange(len(d.corpus)), d.corpus, fields=d.fields)
    return docs


def distances(d):
    return 1 - d.queries.astype(float) @ d.corpus.astype(float).T


def words_of(text):
    return _WORD.findall(text.lower())


def bm25(d):
    counted = [Counter(words_of(text)) for text in d.fields["text"]]
    lengths = np.array([counts.total() for counts in counted])
    scores = np.zeros((QUERIES, len(counted)))
    for line, text in zip(scores, d.words, strict=True):
        for word in set(words_of(text)):
            counts = np.array([each.get(word, 0) for each in counted])
            having = np.count_nonzero(counts)
            idf = np.log(1 + (len(counts) - having + 0.5) / (having + 0.5))
            line += idf * counts / (counts + 1.2 * (0.25 + 0.75 * lengths / lengths.mean()))
    return scores


def hybrid_scores(d):
    scores = bm25(d)
    return MATCH_WEIGHT * scores / scores.max(axis=1, keepdims=True) - distances(d)


def recency_scores(d):
    return WEIGHT * 0.5 ** (
        (np.datetime64(NOW) - d.fields["day"]) / np.timedelta64(HALF_LIFE)
    ) - distances(d)


def best_of_each_group(d):
    orders = np.argsort(-d.scores, axis=1)
    firsts = [np.sort(np.unique(d.fields["source"][o], return_index=True)[1])[:K] for o in orders]
    return np.take_along_axis(d.scores, np.take_along_axis(orders, np.array(firsts), 1), 1)


def searches(docs, d, **options):
    return np.array([docs.search(query, K, **options).ids for query in d.queries])


def keyword_searches(docs, d):
    return np.array([docs.keyword_search("text", text, K).ids for text in d.words])


def hybrid_searches(docs, d):
    boosts = ({"field": "text", "match": text, "weight": MATCH_WEIGHT} for text in d.words)
    return np.array(
        [docs.search(q, K, boost=b).ids for q, b in zip(d.queries, boosts, strict=True)]
    )


def on_its_own_collection(search):
    def peer(d):
        with tensorwire.embedded(**SETTINGS) as client:
            yield warmed_up(partial(search, filled(client, d), d))

    return peer


def in_bm25s(d):
    """With its scores worked out beforehand, which any write would outdate."""
    import bm25s

    def search(model):
        retrieve = partial(model.retrieve, k=K, show_progress=False)
        return [retrieve([list(set(words_of(text)))]).documents[0] for text in d.words]

    forms, texts = {}, [words_of(text) for text in d.fields["text"]]
    for backend in ("numba", "numpy"):
        model = bm25s.BM25(k1=1.2, b=0.75, method="lucene", backend=backend)
        model.index(texts, show_progress=False)
        forms[backend] = partial(search, model)
    return Timed(forms, np.array)


def row(name, search, scores, index=None, **more):
    def with_scores(scale):
        if index:
            index.ensure_built()
        given = data()
        return given | {"scores": scores(Data(**given))}

    def prepare(ops, d):
        d.docs = filled(ops, d)

    fields = {
        "name": f"{name}, {QUERIES} queries one at a time, 100k sentences",
        "section": "Ranking",
        "data": with_scores,
        "prepare": prepare,
        "ours": lambda ops, d: search(d.docs, d),
        "warm_ups": WARM_UPS,
        "reference": lambda d: -np.sort(-d.scores, axis=1)[:, :K],
        "sample": lambda ids, d: np.take_along_axis(d.scores, ids, axis=1),
        "error": absolute,
        "tolerance": 1e-6,
    }
    return Workload(**fields | more)


def beside_a_plain_search(name, scores, options, **more):
    return row(
        name,
        partial(searches, **options),
        scores,
        peers={PLAIN: on_its_own_collection(searches)},
        peers_are_ours=True,
        target=0.4,
        handicap="A plain search answers a simpler question, in one round.",
        **more,
    )


def after_an_upsert(name, search, scores):
    """Rows are replaced by themselves, so that the scores stay the same."""
    rng = np.random.default_rng(3)

    def before(ops, d):
        rows = rng.choice(len(d.corpus), 10, replace=False)
        fields = {field: [values[at] for at in rows] for field, values in d.fields.items()}
        d.docs.upsert(rows, d.corpus[rows], fields=fields)

    return row(
        f"{name} after an upsert of 10 rows",
        search,
        scores,
        before=before,
        peers={ALONE: on_its_own_collection(search)},
        peers_are_ours=True,
        target_slowdown=(1.25, 0.002),
        handicap="The first search after a write adds its rows to the postings.",
    )


WORKLOADS = [
    beside_a_plain_search(
        "a boost by a field",
        lambda d: WEIGHT * d.fields["votes"] - distances(d),
        {"boost": {"field": "votes", "weight": WEIGHT}},
    ),
    beside_a_plain_search(
        "a boost by a half-life",
        recency_scores,
        {"boost": {"field": "day", "near": NOW, "half_life": HALF_LIFE, "weight": WEIGHT}},
    ),
    beside_a_plain_search(
        f"group_by with {GROUP_ROWS} rows to a group",
        lambda d: -distances(d),
        {"group_by": "source"},
        reference=best_of_each_group,
    ),
    row(
        "keyword_search",
        keyword_searches,
        bm25,
        peers={"bm25s": in_bm25s},
        target=0.7,
        handicap="bm25s stores finished scores, so it can follow no write and no filter's counts.",
    ),
    row(
        "hybrid search",
        hybrid_searches,
        hybrid_scores,
        lance.INDEX,
        peers={"LanceDB": partial(lance.hybrid, k=K)},
        target=2,
        handicap="LanceDB fuses two lists of 10, and its time leaves out its indexing.",
    ),
    after_an_upsert("keyword_search", keyword_searches, bm25),
    after_an_upsert("hybrid search", hybrid_searches, hybrid_scores),
]
