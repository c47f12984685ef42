"""The word2vec example: its steps against PyTorch's autograd, and a run as a user would make it."""

import itertools
import re
import runpy
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.rigged_fixtures import client, server, shared_server  # noqa: F401

SCRIPT = Path(__file__).parents[2] / "client" / "examples" / "word2vec.py"


@pytest.mark.slow
def test_the_loss_follows_pytorch_with_one_call_for_each_step(client, server, rng):  # noqa: F811
    import torch

    example = SimpleNamespace(**runpy.run_path(str(SCRIPT)))
    _, counts, windows = example.read(" ".join(topics.values()))
    tree = example.store_model(client, counts, rng)
    table, code = (torch.from_numpy(client.get(name)) for name in tree)
    model = {
        name: torch.from_numpy(client.get(name)).double().requires_grad_()
        for name in ("embeddings", "weight", "bias")
    }
    optimizer = torch.optim.SGD(model.values(), example.LEARNING_RATE)

    def reference(context, labels):
        x, nodes = model["embeddings"][context].mean(dim=1), table[labels]
        logits = (model["weight"][nodes] * x[:, None]).sum(dim=2) + model["bias"][nodes]
        loss = torch.nn.functional.binary_cross_entropy_with_logits(
            logits, code[labels].double(), (nodes >= 0).double(), reduction="sum"
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item() / len(labels)

    def calls():
        server.until("open_calls", 0)
        return server.metric("calls_total", op="pipeline", status="OK")

    batches, before = list(itertools.islice(example.batches(windows, rng), 100)), calls()
    losses = [example.step(client, tree, *batch, example.LEARNING_RATE) for batch in batches]
    assert calls() - before == len(batches)
    np.testing.assert_allclose(losses, [reference(*batch) for batch in batches], rtol=1e-4)
    for name, expected in model.items():
        np.testing.assert_allclose(client.get(name), expected.detach(), atol=1e-4)


def test_words_of_one_topic_become_neighbours(tmp_path, rng):
    themes = [["ship", "sail", "mast", "deck", "keel", "bow"], list("uvwxyz"), list("äöüßéñ")]
    lines = (" ".join(rng.choice(themes[line % 3], 20)) for line in range(150))
    (tmp_path / "book.txt").write_text("\n".join(lines), "utf-8")
    command = [sys.executable, SCRIPT, "book.txt", "--epochs=5", "--words", "Ship", "whale"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    assert set(re.search("Ship: (.*)", run.stdout)[1].split(", ")) == set(themes[0][1:])
    assert "whale: occurs fewer than" in run.stdout


@pytest.mark.slow
def test_it_learns_from_the_default_text(tmp_path):
    command = [sys.executable, SCRIPT, "--epochs=3"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    losses = [float(loss) for loss in re.findall(r"mean loss ([\d.]+)", run.stdout)]
    assert losses[-1] < losses[0] - 0.3
    assert len(re.findall(r"^\w+: (?:\w+, ){4}\w+$", run.stdout, re.MULTILINE)) == 5
