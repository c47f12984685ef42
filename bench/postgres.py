"""PostgreSQL with pgvector: an HNSW index with its default graph, and a B-tree on the tenant."""

import os
import pwd
import secrets
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from bench import data, loopback
from bench.embeddings import HELD_OUT, SETS
from bench.indexes import Index, least_effort, recall, true_neighbors
from bench.workload import THREADS, Timed

# In the virtual environment, with its data, so that deleting that removes them both.
PREFIX = Path(sys.prefix, "postgres")
# The table and the graph fit in memory, both to build and to search.
SETTINGS = {
    "shared_buffers": "1GB",
    "maintenance_work_mem": "1GB",
    "max_wal_size": "4GB",
    "max_parallel_maintenance_workers": THREADS - 1,
    "jit": "off",
    "autovacuum": "off",
    "listen_addresses": loopback.HOST,
    "unix_socket_directories": "",
}
# A filter that leaves less than this share of the rows is quicker through the B-tree.
NARROW = 0.1


def install():
    if not (PREFIX / "bin" / "postgres").exists():
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", PREFIX]
        subprocess.run([*create, "--channel", "conda-forge", "postgresql", "pgvector"], check=True)


def versions():
    found = (path.stem.split("-") for path in sorted(PREFIX.glob("conda-meta/p*.json")))
    return {name: version for name, version, *_ in found if name in ("postgresql", "pgvector")}


def _unprivileged():
    """PostgreSQL refuses to run as root."""
    if os.geteuid():
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def _path():
    if not PREFIX.exists():
        raise ModuleNotFoundError(name="postgresql")
    return PREFIX / f"minilm-{SETS['minilm']}"


def _create(folder):
    """Other users of the machine can reach loopback too, so it gets a password."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(0o700)
    (folder / "password").write_text(secrets.token_hex())
    if owner := _unprivileged():
        os.chown(folder, owner["user"], owner["group"])
    options = ["--username=bench", "--auth=scram-sha-256", "--pwfile=password", "--no-locale"]
    command = [PREFIX / "bin" / "initdb", *options, "--encoding=UTF8", "data"]
    subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, check=True, **owner)


@contextmanager
def _database(folder):
    import psycopg
    from pgvector.psycopg import register_vector

    port = loopback.free_port()
    settings = [f"--{name}={value}" for name, value in (SETTINGS | {"port": port}).items()]
    command = [PREFIX / "bin" / "postgres", "-D", "data", *settings]
    login = {"user": "bench", "password": (folder / "password").read_text(), "dbname": "postgres"}
    connect = partial(psycopg.connect, host=loopback.HOST, port=port, autocommit=True, **login)
    running = loopback.serving(command, connect, signal.SIGINT, cwd=folder, **_unprivileged())
    with running as database, database:
        database.execute("CREATE EXTENSION IF NOT EXISTS vector")
        register_vector(database)
        yield database


def _build(folder):
    """It copies the rows in and then builds the indexes, which is the quicker order."""
    corpus = data.sentence_embeddings()[HELD_OUT:]
    _create(folder)
    with _database(folder) as database:
        start = time.perf_counter()
        vector = f"vector({corpus.shape[1]}) STORAGE PLAIN"
        database.execute(f"CREATE TABLE docs (id int PRIMARY KEY, tenant text, embedding {vector})")
        with database.cursor().copy("COPY docs FROM STDIN (FORMAT BINARY)") as copy:
            copy.set_types(["int4", "text", "vector"])
            for number, tenant in enumerate(data.tenants(len(corpus)).tolist()):
                copy.write_row((number, tenant, corpus[number]))
        database.execute("CREATE INDEX ON docs USING hnsw (embedding vector_ip_ops)")
        database.execute("CREATE INDEX ON docs (tenant)")
        seconds = time.perf_counter() - start
        database.execute("VACUUM ANALYZE docs")
        database.execute("CHECKPOINT")
    return {"seconds": seconds}


INDEX = Index(_path, _build)


def peer(d, k, tenant=None):
    """A prepared statement in binary form for each query, ranked by the inner product."""
    narrow = tenant is not None and float(d.mask.mean()) < NARROW
    where = f"WHERE tenant = '{tenant}'" if tenant else ""
    # The graph cannot give the order of a sum, so adding 0 leaves the planner the B-tree.
    distance = f"(embedding <#> %b){' + 0' * narrow}"
    statement = f"SELECT {distance}, id FROM docs {where} ORDER BY 1 LIMIT {k}"

    def search(queries):
        run = partial(cursor.execute, statement, prepare=True)
        return [run((query,)).fetchall() for query in queries]

    def set_effort(effort):
        database.execute(f"SET hnsw.ef_search = {effort}")

    def reached(effort):
        set_effort(effort)
        return recall([[number for _, number in rows] for rows in search(probes)], true)

    def arrays(answers):
        negated, numbers = np.moveaxis(np.array(answers), 2, 0)
        return 1 + negated, numbers

    INDEX.record()
    with _database(_path()) as database:
        cursor, note = database.cursor(binary=True), "exact, by a B-tree on the field"
        database.execute("SET plan_cache_mode = force_generic_plan")
        if not narrow:
            database.execute("SET enable_sort = off")  # Or it may scan the table.
            database.execute("SET hnsw.iterative_scan = strict_order")
            probes, true = true_neighbors(k, tenant)
            effort, share = least_effort(reached)
            set_effort(effort)
            note = f"recall {share:.1%} at ef_search {effort}"
        yield Timed(partial(search, d.queries), arrays, note)
