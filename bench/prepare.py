"""Makes what the benchmark needs once. What is there already is left as it is."""

import argparse

from bench import embeddings, hnsw, lance, near_pairs, postgres, qdrant
from bench.process import Forked

STEPS = ("postgres", *embeddings.SETS, "indexes")


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.prepare", description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"some of {', '.join(STEPS)}; or all")
    steps = parser.parse_args().steps or STEPS
    if unknown := set(steps) - set(STEPS):
        parser.error(f"there is no step {unknown.pop()}")
    if "postgres" in steps:
        try:
            postgres.install()
        except FileNotFoundError:
            print("micromamba is not installed, so the rows will go without pgvector")
    for name in embeddings.SETS:
        if name in steps:
            _embed(name)
            if name in near_pairs.KNOWN:
                near_pairs.of(name)
    if "indexes" in steps:
        hnsw.INDEX.ensure_built()
        lance.INDEX.ensure_built()
        qdrant.INDEX.ensure_built()


def _embed(name):
    if not embeddings.cache_file(name).exists():
        print(f"embedding {embeddings.SETS[name]:,} lines as {name}, which takes minutes")
        # Apart, so that the runtime's threads are not in the process that indexes fork from.
        with Forked(lambda cleanup: embeddings.save(name), limit=None) as embedder:
            embedder.wait()


if __name__ == "__main__":
    main()
