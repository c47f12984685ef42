"""An op's progress, from a kernel's note to the caller's callback."""

import asyncio
import threading

import grpc
import numpy as np
import pytest

import tensorwire
from tensorwire.v1 import compute_pb2, compute_pb2_grpc
from tensorwire.wire.tensors import inline_fields
from tensorwire_server.core.backend import Backend
from tensorwire_server.core.cancellation import CallCancelledError, Cancellation
from tensorwire_server.core.context import Context
from tensorwire_server.core.progress import TOTAL, watched

POINTS = np.arange(12.0).reshape(6, 2)
# Many blocks of queries, which take several seconds together.
ROWS = np.random.default_rng(0).random((200_000, 24), np.float32)
LONG = {"queries": ROWS, "corpus": ROWS[:20_000], "p": 1}


class StopError(Exception):
    pass


def stop_once_under_way(seen):
    def progress(done, total):
        seen.append((done, total, threading.get_ident()))
        if done:
            raise StopError

    return progress


def test_nested_loops_share_the_whole():
    ctx, shares = Context(Backend("numpy", threads=1), 1), []
    for _ in ctx.tiles(4, 3, reports=True):
        for _ in ctx.tiles(2, 1, reports=True):
            ctx.progress(1, 2)
            ctx.without_progress().progress(1, 1)
            shares.append(ctx.gate.cancellation.share_done)
    assert shares == [3 / 16, 9 / 16, 13 / 16, 15 / 16]
    assert ctx.gate.cancellation.share_done == 1


def test_reports_only_rise_and_the_total_waits_for_success():
    cancellation, finish = Cancellation(), threading.Event()
    reports = watched(finish.wait, cancellation, lambda done, total: done)
    assert next(reports) == 0
    cancellation.share_done = 1.0
    assert next(reports) == TOTAL - 1
    cancellation.share_done = 0.5  # As when an op starts over with less memory.
    threading.Timer(0.15, finish.set).start()
    assert list(reports) == [TOTAL]


def test_a_listener_that_leaves_ends_the_work():
    cancellation, ended = Cancellation(), []

    def work():
        cancellation.share_done = 0.5
        with pytest.raises(CallCancelledError):
            cancellation.wait_until(lambda: False)
        ended.append(True)

    reports = watched(work, cancellation, lambda done, total: done)
    assert [next(reports), next(reports)] == [0, TOTAL // 2]
    reports.close()
    assert ended


@pytest.mark.parametrize("op", ["knn", "radius_search"])
def test_a_call_goes_from_none_to_all_with_the_same_result(client, op):
    seen, search = [], getattr(client, op)
    found = search(None, POINTS, 3, progress=lambda *report: seen.append(report))
    np.testing.assert_equal(tuple(found), tuple(search(None, POINTS, 3)))
    assert (seen[0], seen[-1]) == ((0, TOTAL), (TOTAL, TOTAL))
    assert seen == sorted(set(seen))


def test_a_call_that_fails_never_reports_the_total(client):
    seen = []
    with pytest.raises(tensorwire.InvalidArgumentError, match="radius must be a number"):
        client.radius_search(None, POINTS, [np.nan] * 6, progress=lambda *r: seen.append(r))
    assert (TOTAL, TOTAL) not in seen
    with pytest.raises(tensorwire.InvalidArgumentError, match="progress must be a function"):
        client.knn(None, POINTS, 1, progress=True)


def test_the_callback_may_make_calls_itself(client):
    seen = []
    client.knn(None, POINTS, 1, progress=lambda *_: seen.append(client.knn(POINTS[2], POINTS, 1)))
    assert {found.indices.item() for found in seen} == {2}


def test_an_exception_in_the_callback_ends_a_long_call(client):
    seen = []
    with pytest.raises(StopError):
        client.knn(k=1, **LONG, progress=stop_once_under_way(seen))
    (first, _, thread), (done, total, same_thread) = seen
    assert first == 0 < done < total
    assert thread == same_thread == threading.get_ident()


def test_the_asyncio_client_reports_and_stops(local_client):
    async def search(seen):
        async with tensorwire.AsyncClient(local_client.address) as client:
            await client.knn(None, POINTS, 1, progress=lambda *report: seen.append(report))
            assert seen[-1] == (TOTAL, TOTAL)
            with pytest.raises(StopError):
                await client.radius_search(radius=0, **LONG, progress=stop_once_under_way([]))

    asyncio.run(search([]))


def test_only_a_request_that_asks_gets_messages_of_progress(local_client):
    knn = {"corpus": {"tensor": inline_fields(POINTS)}, "k": 1}
    with grpc.insecure_channel(local_client.address) as channel:

        def parts(**request):
            replies = compute_pb2_grpc.ComputeServiceStub(channel).Run(
                iter([compute_pb2.RunRequest(**request)])
            )
            return [reply.WhichOneof("part") for reply in replies]

        assert parts(knn=knn) == ["knn"]
        *before, last = parts(knn=knn, report_progress=True)
        assert (set(before), last) == ({"progress"}, "knn")
        with pytest.raises(grpc.RpcError, match="not for a pipeline"):
            parts(pipeline={"steps": [{"op": {"knn": knn}}]}, report_progress=True)
