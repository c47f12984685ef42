"""`Collection.find_duplicates`, against a plain loop over the rows in order of upsert."""

import asyncio

import numpy as np
import pytest

import tensorwire


@pytest.fixture
def made(client):
    yield lambda dim, **settings: client.create_collection("copies", dim, **settings)
    client.delete_collection("copies")


def by_a_loop(rows, radius):
    """``rows`` maps ids to vectors of whole numbers, whose cityblock distances are exact."""
    staying, found = {}, []
    for id, vector in rows.items():
        distances = {other: abs(vector - at).sum() for other, at in staying.items()}
        nearest = min(distances, key=distances.get, default=None)
        if nearest is not None and distances[nearest] <= radius:
            found.append((id, nearest, distances[nearest]))
        else:
            staying[id] = vector
    return found


def listed(duplicates):
    return list(zip(*(each.tolist() for each in duplicates), strict=True))


@pytest.mark.parametrize("name", [int, "row {}".format])
def test_only_live_matching_rows_take_part_in_order_of_upsert(made, rng, name):
    collection, rows, even = made(2, metric="l1"), {}, set()
    assert listed(collection.find_duplicates(1)) == []
    for size in (60, 25):  # The second replaces some rows, which then come last.
        numbers, vectors = rng.permutation(70)[:size].tolist(), rng.integers(0, 12, (size, 2))
        ids = [*map(name, numbers)]
        collection.upsert(ids, vectors, fields={"even": [n % 2 == 0 for n in numbers]})
        rows = {id: rows[id] for id in rows if id not in ids} | dict(zip(ids, vectors, strict=True))
        even |= {name(n) for n in numbers if n % 2 == 0}
        assert listed(collection.find_duplicates(2)) == by_a_loop(rows, 2) != []
    matching = {id: vector for id, vector in rows.items() if id in even}
    assert listed(collection.find_duplicates(2, where={"even": True})) == by_a_loop(matching, 2)
    assert listed(collection.find_duplicates(2, where={"$id": {"$in": []}})) == []
    duplicates = collection.find_duplicates(2).rows
    assert collection.delete(duplicates) == len(duplicates)
    assert listed(collection.find_duplicates(2)) == []
    with pytest.raises(tensorwire.InvalidArgumentError, match="radius must be a number"):
        collection.find_duplicates(np.nan)


def test_more_ids_than_a_message_holds_reach_the_asyncio_client(local_client):
    ids = [f"{number:0400}" for number in range(6000)]

    async def found():
        async with tensorwire.AsyncClient(local_client.address) as client:
            collection = await client.create_collection("copies", 1, metric="bit_hamming")
            try:
                await collection.upsert(ids, np.ones((len(ids), 1), np.uint8))
                return await collection.find_duplicates(0)
            finally:
                await client.delete_collection("copies")

    assert listed(asyncio.run(found())) == [(id, ids[0], 0) for id in ids[1:]]
