"""What the wire adds: rows of other tables through a private server, beside the embedded client."""

from dataclasses import replace

from bench.contenders import as_peer
from bench.workloads import distance, geometry, matrix, search, training

# A call whose inputs and result are stored should keep this share of its embedded speed.
STORED_TARGET = 0.7
ROWS = {
    row.name: row
    for module in (distance, geometry, matrix, search, training)
    for row in module.WORKLOADS
}
LARGE = "cdist p = 2, 2048² × 128", "cross, 4M × 3", "transpose, 4096²"


def served(row, note="served", **changes):
    fields = {
        "name": f"{row.name}, {note}",
        "section": "What the wire adds",
        "on": "server",
        "peers": {"embedded": as_peer(row)},
        "peers_are_ours": True,
        **dict.fromkeys(["target", "against", "target_counts"]),
        "handicap": "",
        "grows": False,
        "chart": False,
    }
    return replace(row, **fields | changes)


def in_a_pipeline(row, inputs):
    def ours(client, d):
        p = client.pipeline()
        stored = p.run(p.put("out", row.ours(p, d)))
        return lambda: client.get(stored)  # Called only to check the result.

    return served(
        row,
        "served, with the inputs and the result stored",
        stored=inputs,
        ours=ours,
        sample=lambda result, d: row.sample(result() if callable(result) else result, d),
        target=STORED_TARGET,
    )


WORKLOADS = [
    served(ROWS["cross, 200 × 3"]),
    served(ROWS["knn, 1 query, cosine, 100k sentence embeddings"]),
    served(ROWS["knn, 256 queries, cosine, 100k sentence embeddings"]),
    served(ROWS[training.WORD2VEC]),
    *(served(ROWS[name], "sent and returned") for name in LARGE),
    *map(in_a_pipeline, map(ROWS.get, LARGE), [("x", "y"), ("x", "y"), ("x",)]),
]
