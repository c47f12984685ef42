"""Metrics and logs."""

import json
import re
import time
from datetime import datetime

import numpy as np
import pytest

import tensorwire
from tensorwire_server.backends.cpu import machine
from tests.support.servers import eventually
from tests.support.service import MIB, ROOT, Rigged, Upload


def test_metrics_count_calls_time_bytes_and_memory(server, client):
    series = {
        "ok": ("calls_total", {"op": "transpose", "status": "OK"}),
        "missing": ("calls_total", {"op": "transpose", "status": "NOT_FOUND"}),
        "queued": ("queue_seconds_count", {"op": "transpose"}),
        "computed": ("compute_seconds_count", {"op": "transpose"}),
        "seconds": ("compute_seconds_sum", {"op": "transpose"}),
        "in": ("received_bytes_total", {}),
        "out": ("sent_bytes_total", {}),
    }

    def read():
        return np.array([server.metric(name, **labels) for name, labels in series.values()])

    before = read()
    client.transpose(np.ones((2, 2)))
    client.transpose(np.ones((3, MIB), np.uint8))  # Through Run, but counted as the op.
    with pytest.raises(tensorwire.NotFoundError):
        client.transpose("absent")
    client.put("kept", np.ones(MIB, np.uint8))
    server.until("open_calls", 0)
    rise = dict(zip(series, read() - before, strict=True))
    assert [rise[name] for name in ("ok", "missing", "queued", "computed")] == [2, 1, 3, 2]
    assert rise["seconds"] > 0
    assert (rise["in"] // 1024, rise["out"] // 1024) == (4096, 3072)

    info = client.info()
    assert server.metric("memory_limit_bytes", memory="host") == info.memory_limit == 256 * MIB
    assert server.metric("memory_used_bytes") == info.memory_used >= MIB
    assert server.metric("memory_stored_bytes") == info.memory_used


def test_time_in_the_queue_is_measured(server):
    before = server.metric("queue_seconds_sum", op="max_abs")
    running = Upload(server.compute, 245).admitted()
    waiting = Upload(server.compute, 3)
    server.until("queued_calls", 1)
    since = time.monotonic()
    server.metric("open_calls")
    waited = time.monotonic() - since
    running.call.cancel()
    waiting.finish()
    server.settle()
    assert server.metric("queue_seconds_sum", op="max_abs") - before >= waited


def test_the_page_lists_every_metric(server, client):
    client.max_abs([1.0])
    page = (ROOT / "docs/operations.md").read_text("utf-8")
    listed = set(re.findall(r"^\| `(tensorwire_\w+)`", page, re.MULTILINE))
    served = set(re.findall(r"^# TYPE (tensorwire_\w+)", server.metrics_page(), re.MULTILINE))
    assert listed == {name for name in served if not name.endswith("_created")}


def test_the_text_log_has_one_line_for_each_record(server, client):
    client.cross([1, 0, 0], [0, 1, 0])
    eventually(lambda: "debug cross: OK in" in server.log)
    for line in server.lines:
        stamp, level, _ = line.split(" ", 2)
        assert datetime.fromisoformat(stamp).tzinfo
        assert level in ("debug", "info", "warning", "error")


def test_the_json_log_and_the_defaults(tmp_path):
    with Rigged(tmp_path, env={"TENSORWIRE_LOG_FORMAT": "json"}) as server, server.client() as c:
        assert c.info().memory_limit == pytest.approx(0.8 * machine.memory_bytes(), abs=1)
        with server.set("faulty"), pytest.raises(tensorwire.InternalError):
            c.max_abs([1.0])
    records = [json.loads(line) for line in server.lines]
    assert {tuple(record) for record in records} == {("time", "level", "message")}
    assert {record["level"] for record in records} == {"info", "error"}
    assert records[-1]["message"].endswith("a private detail\nerror: a forged line")


def test_a_cancelled_upload_is_not_counted_as_malformed(server):
    before = server.metric("calls_total", op="max_abs", status="CANCELLED")
    for _ in range(10):
        Upload(server.compute, 1).admitted().call.cancel()
    server.settle()
    assert not [line for line in server.lines if line.split(" ")[1] == "error"]
    # On a loaded machine, the odd cancellation comes too late to tell.
    assert server.metric("calls_total", op="max_abs", status="CANCELLED") - before > 5
