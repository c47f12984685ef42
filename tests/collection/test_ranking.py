"""Boosts, groups, pages and counts, against brute force. Whole numbers make many ties."""

import asyncio
import datetime
import math
from collections import Counter

import numpy as np
import pytest

import tensorwire
from tensorwire import InvalidArgumentError, NotFoundError, ResourceExhaustedError
from tensorwire_server.collection.ranking import groups, rounds
from tensorwire_server.core.backend import Backend
from tests.backends.cuda.backends import cuda_backend
from tests.collection.ranking import Mirror, client_on, sentences
from tests.conftest import CPU
from tests.store.harness import serving
from tests.support.servers import eventually

NOW, DAY = datetime.datetime(2026, 1, 1), datetime.timedelta(days=1)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def points(rng, count, dim):
    return rng.integers(-3, 4, (count, dim)).astype(np.float32)


def random_fields(rng, count):
    fields = {
        "votes": rng.integers(-5, 40, count).tolist(),
        "price": rng.choice([0.0, -0.0, 0.5, -2.25, 7.0, math.nan], count).tolist(),
        "day": [NOW - DAY * days for days in rng.integers(-20, 300, count).tolist()],
        "source": [f"s{n}" for n in rng.integers(12, size=count)],
        "tenant": np.where(rng.random(count) < 0.97, 0, rng.integers(9, size=count)).tolist(),
        "text": sentences(rng, count),
    }
    return {n: [None if rng.random() < 0.02 else v for v in some] for n, some in fields.items()}


def filled(client, rng, rows, dim=4):
    collection = client.create_collection("ranked", dim, metric="sqeuclidean", dtype="float32")
    mirror = Mirror(collection)
    for ids in np.array_split(np.arange(rows), 8):
        mirror.upsert(ids.tolist(), points(rng, len(ids), dim), **random_fields(rng, len(ids)))
    return mirror


def random_options(rng, queries, spread):
    """``spread`` is about how far apart the distances are."""
    filters = {"votes": {"$gte": 20}}, {"source": {"$lt": "s2"}}, {"text": {"$match": "w1 w0"}}
    forms = (
        *({"field": name} for name in ("votes", "price")),
        {"where": pick(rng, *filters)},
        {"field": "day", "near": NOW - DAY * int(rng.integers(50)), "half_life": 30 * DAY},
        {"field": "votes", "near": 7.5, "half_life": 2},
        {"field": "text", "match": pick(rng, "w2 w7 w0", sentences(rng, queries))},
    )
    weights = 0, 1 / 32, 0.25, 1, 64, -0.125, -4
    options = {
        "where": pick(rng, *filters, {"votes": {"$gte": 39}}, {"votes": {"$gte": 99}}),
        "offset": pick(rng, 1, 7, 150),
        "max_distance": pick(rng, 0.0, spread, 4 * spread),
        "group_by": pick(rng, "source", "tenant", "votes", "price", "day"),
    }
    options = {name: value for name, value in options.items() if rng.random() < 0.4}
    if "group_by" in options:
        options["per_group"] = pick(rng, 1, 1, 3)
    count = pick(rng, 0, 1, 1, 1, 2, 3)
    boost = [pick(rng, *forms) | {"weight": spread * pick(rng, *weights)} for _ in range(count)]
    return options | {"boost": boost}


def check_random_searches(mirror, rng, searches, dim=4, spread=8.0):
    for number in range(searches):
        some = rng.choice(list(mirror.rows), 6, replace=False).tolist()
        if number % 8 == 3:
            mirror.upsert(some, points(rng, 6, dim), **random_fields(rng, 6))
        elif number % 8 == 5:
            mirror.update(some, **random_fields(rng, 6))
        elif number % 8 == 7:
            mirror.delete(some[2:])
        if number == searches // 2:
            mirror.collection.compact()
        count = pick(rng, 1, 2)
        asked = pick(rng, *[{"queries": points(rng, count, dim)}] * 2, {"ids": some[:count]})
        mirror.check(pick(rng, 1, 3, 10, 40), **asked, **random_options(rng, count, spread))


@pytest.mark.parametrize("target", [*CPU, "emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_random_rankings_are_those_of_brute_force(target, rng, monkeypatch):
    monkeypatch.setattr(rounds, "TESTED_ROWS", 400)
    backend = Backend(target, threads=2) if target in CPU else cuda_backend(target)
    with client_on(backend) as client:
        check_random_searches(filled(client, rng, 900), rng, 120 if target in CPU else 30)


def test_random_rankings_come_whole_over_the_wire(local_client, rng):
    try:
        check_random_searches(filled(local_client, rng, 300), rng, 40)
    finally:
        local_client.delete_collection("ranked")


@pytest.mark.slow
@pytest.mark.parametrize("backend", CPU)
def test_random_rankings_of_vectors_in_a_file(backend, tmp_path, rng):
    with serving("--data-dir", tmp_path, "--memory-limit=32MiB", f"--backend={backend}") as client:
        mirror = filled(client, rng, 1800, 4096)
        eventually(lambda: "its rows stay in its file" in client.server.log)
        check_random_searches(mirror, rng, 20, 4096, 512.0)


@pytest.fixture
def line():
    """Row i is at distance i² from 0. With it comes the number of rows in each round."""
    sizes, nearest = [], rounds.nearest
    with client_on(Backend("numpy", 1)) as client, pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            rounds, "nearest", lambda c, s: (sizes.append(s.filter.count), nearest(c, s))[1]
        )
        mirror = Mirror(client.create_collection("line", 1, metric="sqeuclidean"))
        yield mirror, np.arange(20_000.0)[:, None], sizes


def test_the_furthest_row_wins_by_its_boost_in_a_round_of_its_own(line):
    mirror, vectors, sizes = line
    mirror.upsert(range(20_000), vectors, votes=[0] * 19_999 + [10**9])
    hits = mirror.check(3, [[0.0]], boost=[{"field": "votes", "weight": 1}])
    assert hits.ids.tolist() == [[19_999, 0, 1]]
    assert sizes == [20_000, 1]


@pytest.mark.parametrize("far", [1.0, 2.0])
def test_a_row_that_no_round_has_taken_still_wins_a_tie(line, far):
    mirror, vectors = line[0], np.ones((101, 1))
    vectors[50], vectors[100] = far, 0
    mirror.upsert(range(101), vectors, votes=[far**2 * (row == 50) for row in range(101)])
    hits = mirror.check(1, [[0.0]], boost=[{"field": "votes", "weight": 1}])
    assert (hits.ids.tolist(), hits.scores.tolist()) == ([[50]], [[0]])


def test_a_group_with_nearly_all_rows_is_left_out_once_it_is_full(line):
    mirror, vectors, sizes = line
    mirror.upsert(range(20_000), vectors, source=["big"] * 19_997 + ["a", None, None])
    hits = mirror.check(10, [[0.0]], group_by="source", per_group=2)
    assert hits.ids.tolist() == [0, 1, 19_997, 19_998, 19_999]
    assert sizes[2:] == [3]


def test_many_full_groups_are_not_hashed_again_for_each_piece(line, monkeypatch):
    (mirror, vectors, _), hashed, index_in = line, [], groups.pc.index_in

    def counted(values, full, **options):
        hashed.append(len(full))
        return index_in(values, full, **options)

    names = [f"{row % 500:04}" * 500 for row in range(6000)]
    mirror.upsert(range(6002), vectors[:6002], source=[*names, "last", None])
    monkeypatch.setattr(groups.pc, "index_in", counted)
    assert mirror.check(502, [[0.0]], group_by="source").ids[-2:].tolist() == [6000, 6001]
    assert 0 < sum(hashed) <= 6002


def test_boosts_that_grow_with_the_distance_take_few_rounds(line):
    mirror, vectors, sizes = line
    mirror.upsert(range(20_000), vectors, votes=[2 * n * n for n in range(20_000)])
    mirror.check(1, [[0.0]], boost=[{"field": "votes", "weight": 1}])
    assert len(sizes) <= 8


def test_infinite_boosts_rank_first_and_last(line):
    mirror, vectors, _ = line
    up, down = [0.0] * 98 + [math.inf] * 2, [-math.inf] + [0.0] * 98 + [-math.inf]
    mirror.upsert(range(100), vectors[:100], up=up, down=down)
    boost = [{"field": name, "weight": 1} for name in ("up", "down")]
    assert mirror.collection.search([0.0], 2, boost=boost).ids.tolist() == [98, 1]
    last = mirror.collection.search([0.0], 2, boost=boost, offset=98)
    assert (last.ids.tolist(), last.scores.tolist()) == ([0, 99], [-math.inf] * 2)


def test_an_answer_that_cannot_fit_is_refused_before_any_search(line):
    _, vectors, sizes = line
    with tensorwire.embedded(memory_limit="256MiB", backend="numpy") as client:
        docs = client.create_collection("line", 1)
        docs.upsert(range(20_000), vectors)
        with pytest.raises(ResourceExhaustedError, match="needs 19,199,040,000 bytes"):
            docs.search(None, 10**18, offset=1)
    assert sizes == []


@pytest.mark.parametrize("metric", ["cosine", "neg_dot", "euclidean"])
def test_scores_of_real_vectors_are_the_boost_less_the_distance(embedded_client, metric, rng):
    vectors, votes = rng.standard_normal((20_000, 32), np.float32), rng.random(20_000)
    x, query = vectors.astype(float), rng.standard_normal(32)
    distances = {
        "cosine": 1 - x @ query / np.linalg.norm(x, axis=1) / np.linalg.norm(query),
        "neg_dot": -x @ query,
        "euclidean": np.linalg.norm(x - query, axis=1),
    }[metric]
    docs = embedded_client.create_collection("real", 32, metric=metric)
    try:
        docs.upsert(np.arange(20_000), vectors, fields={"votes": votes})
        for weight in distances.std() * np.array([0.1, 3, 100, -3]):
            hits = docs.search(query, 10, boost={"field": "votes", "weight": weight})
            scores = weight * votes - distances
            assert hits.ids.tolist() == np.argsort(-scores)[:10].tolist()
            np.testing.assert_allclose(hits.scores, scores[hits.ids], rtol=0, atol=4e-6)
    finally:
        embedded_client.delete_collection("real")


@pytest.fixture(scope="module")
def mirror():
    with client_on(Backend("numpy", 1)) as client:
        yield filled(client, np.random.default_rng(0), 400)


def test_pages_join_up_to_the_long_answer(mirror, rng):
    for _ in range(12):
        options, query = random_options(rng, 1, 8.0) | {"offset": 0}, points(rng, 1, 4)[0]
        whole = mirror.collection.search(query, 63, **options).records()
        pages = [
            mirror.collection.search(query, 9, **options | {"offset": n * 9}) for n in range(7)
        ]
        assert [hit for page in pages for hit in page.records()] == whole


def test_without_queries_the_matching_rows_are_ranked_for_each_other(mirror):
    options = {"where": {"votes": {"$gte": 9}}, "boost": [{"field": "price", "weight": 1}]}
    ids = [row["id"] for row in mirror.matching(options["where"])]
    hits = mirror.collection.search(None, 2, **options)
    assert len(ids) > 256
    assert hits.query_ids.tolist() == ids
    assert hits.records()[250:262] == mirror.check(2, ids=ids[250:262], **options).records()


def test_counts_and_facets_are_those_of_brute_force(mirror, rng):
    for field in ("source", "votes", "day", "tenant") * 3:
        where, ball = pick(rng, None, {"votes": {"$gte": 20}}), {}
        rows = mirror.matching(where)
        if rng.random() < 0.7:
            ball = {"near": points(rng, 1, 4)[0], "radius": pick(rng, -1, 9, 20)}
            rows = [r for r in rows if ((r["vector"] - ball["near"]) ** 2).sum() <= ball["radius"]]
        assert mirror.collection.count(where=where, **ball) == len(rows)
        counts = Counter(row[field] for row in rows if row[field] is not None)
        limit = pick(rng, None, 0, 3)
        got = mirror.collection.facet(field, where=where, limit=limit, **ball)
        assert [*got.items()] == sorted(counts.items(), key=lambda p: (-p[1], p[0]))[:limit]


def test_a_facet_counts_a_list_once_for_each_distinct_item(docs):
    docs.update(["a", "b"], {"tags": [["t", "u", "t"], ["u"]], "x": [0.0, -0.0]})
    docs.update(["a"], {"ints": [[4, 4]], "none": [None]})
    assert [*docs.facet("tags").items()] == [("u", 2), ("t", 1)]
    assert (docs.facet("ints"), docs.facet("x"), docs.facet("none")) == ({4: 1}, {0: 2, 2: 1}, {})
    assert docs.facet("tags", near=[3, 4], radius=0) == {"u": 1}
    docs.delete(["a"])
    assert docs.count(near=[0, 0], radius=5) == 1


def test_hits_have_scores_and_vectors_in_every_form(docs):
    hits = docs.search([0, 0], 2, boost={"field": "n", "weight": 6}, vectors=True, fields=["s"])
    assert hits.records() == [
        {"id": "b", "distance": 5, "score": 7, "vector": [3, 4]},
        {"id": "a", "distance": 0, "score": 6, "vector": [0, 0], "s": "p"},
    ]
    assert hits.to_arrow()["score"].to_pylist() == hits.to_pandas()["score"].tolist() == [7, 6]
    plain = docs.search([[0, 0]], 2, vectors=True)
    assert (plain.scores, plain.offsets, plain.vectors.shape) == (None, None, (1, 2, 2))
    flat = docs.search([[0, 0], [9, 9]], 2, max_distance=4, vectors=True)
    assert (flat.ids.tolist(), flat.offsets.tolist()) == (["a", "c"], [0, 1, 2])
    assert flat.vectors.tolist() == [[0, 0], [6, 8]]
    assert docs.search(np.empty((0, 2)), 2, offset=1).ids.size == 0


def test_similar_takes_one_id_or_many(docs):
    assert docs.similar("a", 5, vectors=True).vectors.tolist() == [[3, 4], [6, 8]]
    assert docs.similar("a", 5, max_distance=5).records() == [{"id": "b", "distance": 5}]
    assert docs.similar(["c", "a"], 1).ids.tolist() == [["b"], ["b"]]
    uneven = docs.similar(["c", "a"], 5, where={"n": {"$gte": 1}})
    assert (uneven.ids.tolist(), uneven.offsets.tolist()) == (["b", "a", "b"], [0, 2, 3])
    with pytest.raises(NotFoundError, match="'docs' has no row with the id 'z'"):
        docs.similar(["a", "z"], 1)


def test_a_time_may_be_text_and_its_half_life_seconds(docs):
    docs.update(["a", "b"], {"day": [NOW - DAY, NOW + 2 * DAY]})
    for near, half_life in (("2026-01-01T01:00+01:00", 86_400), (np.datetime64(NOW), DAY)):
        boost = {"field": "day", "near": near, "half_life": half_life, "weight": 4}
        assert docs.search([0, 0], 3, boost=boost).scores.tolist() == [2, -4, -10]


def test_an_empty_collection_and_packed_bits_are_ranked(client):
    codes = client.create_collection("codes", 1, metric="bit_hamming")
    try:
        options = {"boost": {"field": "text", "match": "b", "weight": 9}, "group_by": "text"}
        assert codes.search(np.int8([-1]), 2, **options).records() == []
        assert (codes.keyword_search("text", "b", 1).records(), codes.facet("text")) == ([], {})
        assert codes.count(near=np.int8([-1]), radius=1) == 0
        codes.upsert([1, 2, 3], np.uint8([[255], [254], [0]]), fields={"text": ["a", "a", "b"]})
        assert codes.search(np.int8([-1]), 3, **options).ids.tolist() == [3, 1]
        assert codes.count(near=np.int8([-1]), radius=1) == 2
    finally:
        client.delete_collection("codes")


def test_the_asyncio_client_ranks(local_client, rng):
    async def ask():
        async with tensorwire.AsyncClient(local_client.address) as client:
            docs = await client.create_collection("later", 1)
            await docs.upsert([1, 2], [[0], [1]], fields={"text": ["a", "b"]})
            found = await docs.similar(1, 1), await docs.keyword_search("text", "b", 1)
            return [hits.ids.tolist() for hits in found], await docs.facet("text")

    try:
        assert asyncio.run(ask()) == ([[2], [2]], {"a": 1, "b": 1})
    finally:
        local_client.delete_collection("later")


DECAY = {"field": "n", "near": 1, "half_life": 1, "weight": 1}
MANY_WORDS = " ".join(map(str, range(1025)))
BAD_BOOSTS = [
    ("boost 0 must be a dictionary, got 'n'", "n"),
    ("boost 1 may have the keys weight, .*, got 'wieght'", [DECAY, {"wieght": 1}]),
    ("boost 0 must have a weight, .* got field", {"field": "n"}),
    ("got weight, field, near$", {"field": "n", "near": 1, "weight": 1}),
    ("weight must be finite, got nan", DECAY | {"weight": math.nan}),
    ("weight must be a number, got '1'", DECAY | {"weight": "1"}),
    ("half_life must be positive and finite, got 0", DECAY | {"half_life": 0}),
    ("half_life must be positive and finite, got -86400", DECAY | {"near": NOW, "half_life": -DAY}),
    ("unit of fixed length", DECAY | {"near": NOW, "half_life": np.timedelta64(1, "M")}),
    ("boost 0: match must have a text", {"field": "n", "match": [], "weight": 1}),
    ("half_life must be a number as near is", DECAY | {"half_life": DAY}),
    ("near must be one time or finite number, got ..soon", DECAY | {"near": "soon"}),
    ("near must be one time or finite number, got .inf", DECAY | {"near": math.inf}),
    ("with a time as near, field 'n' must be of type timestamp", DECAY | {"near": NOW}),
    ("boost 0: field 's' must be of type int or float", {"field": "s", "weight": 0}),
    ("boost 0: field 'n' must be of type string", {"field": "n", "match": "a", "weight": 1}),
    ("has no field 'm'", {"field": "m", "weight": 1}),
    ("one for each of the 1 queries, got 2", {"field": "s", "match": ["a", "b"], "weight": 1}),
    ("at most 1,024 distinct words, got 1,025", {"field": "s", "match": MANY_WORDS, "weight": 1}),
    ("boost may have at most 32 entries, got 33", [DECAY] * 33),
    (
        "boost may take at most 3,000,000 bytes",
        {"field": "s", "match": "a" * 3_000_000, "weight": 1},
    ),
]
BAD_OPTIONS = [
    *((text, {"boost": boost}) for text, boost in BAD_BOOSTS),
    ("offset must be from 0 to 1,000,000, got -1", {"offset": -1}),
    ("offset must be from 0 to 1,000,000, got 1000001", {"offset": 1_000_001}),
    ("max_distance must be a number, got nan", {"max_distance": math.nan}),
    ("group_by 'tags' must be of type .*, and its type is string_list", {"group_by": "tags"}),
    ("per_group must be at least 1, got 0", {"group_by": "s", "per_group": 0}),
    ("per_group needs group_by", {"per_group": 2}),
    ("match of 'n' needs strings, and its type is int", {"where": {"n": {"$match": "a"}}}),
    ("match of 's' must be of type string, got the int 1", {"where": {"s": {"$match": 1}}}),
]


def test_a_bad_option_is_named(docs):
    docs.update(["a"], {"meta": [{"a": 1}]})
    calls = [(text, lambda o=options: docs.search([0, 0], 1, **o)) for text, options in BAD_OPTIONS]
    for text, call in (
        *calls,
        ("k must be at least 1, got 0", lambda: docs.similar("a", 0)),
        ("k must be at least 1, got 0", lambda: docs.keyword_search("s", "p", 0)),
        ("field 'n' must be of type string", lambda: docs.keyword_search("n", "p", 1)),
        ("text may have at most 1,024 distinct", lambda: docs.keyword_search("s", MANY_WORDS, 1)),
        ("queries must be finite", lambda: docs.search([0, math.nan], 1, offset=1)),
        ("its type is json", lambda: docs.search([0, 0], 1, group_by="meta")),
        ("its type is json", lambda: docs.facet("meta")),
        ("limit must be at least 0, got -1", lambda: docs.facet("s", limit=-1)),
        ("near and radius must be given together", lambda: docs.count(radius=0)),
        ("near and radius must be given together", lambda: docs.facet("s", near=[0, 0])),
        (r"near must be one vector of shape \(2,\)", lambda: docs.count(near=[[0, 0]], radius=1)),
        ("near must be finite", lambda: docs.count(near=[0, math.inf], radius=1)),
    ):
        with pytest.raises(InvalidArgumentError, match=text):
            call()
