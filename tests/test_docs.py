"""Every code block of the manual runs, or is listed here with the reason, and its links work."""

import contextlib
import importlib
import inspect
import re
import shlex
import subprocess
import tomllib

import click
import numpy as np
import pytest
import yaml

import tensorwire
from tensorwire.cli.app import commands
from tensorwire_server import main, store_command
from tests.support import manual
from tests.support.manual import README, ROOT, blocks
from tests.support.servers import Server

DOCS = ROOT / "docs"
PAGES = [README, *sorted(DOCS.rglob("*.md"))]

# Shell blocks, by their page and their first words.
NOT_RUN = {
    ("README.md", "make demo"): "It runs these tests. test_package.py installs the package.",
    ("docs/cluster.md", "for gpu in"): "It needs four GPUs.",
    ("docs/containers.md", "docker build -f docker/Dockerfile -t tensorwire:0.3.0-cpu"): "Docker",
    ("docs/containers.md", "docker build -f docker/Dockerfile -t tensorwire:0.3.0-cuda"): "Docker",
    ("docs/containers.md", "docker compose"): "Docker",
    ("docs/containers.md", "kubectl create"): "Kubernetes",
}
# Their commands expect a server at TENSORWIRE_SERVER.
SERVED = {"docs/command-line.md", "docs/protocol.md"}
# They start many processes, or need tools that `make test` lacks.
SLOW_PAGES = {*SERVED, "docs/cluster.md", "docs/guides/server.md"}


def name(page):
    return page.relative_to(ROOT).as_posix()


def is_listed(page, block):
    return any(name(page) == path and block.source.startswith(start) for path, start in NOT_RUN)


def cases():
    """A page's blocks that need no extra, and apart from them those that do."""
    for page in PAGES:
        code = [
            b for b in blocks(page) if b.language in ("python", "sh") and not is_listed(page, b)
        ]
        with_extras = [block for block in code if manual.EXTRAS.search(block.source)]
        if plain := [block for block in code if block not in with_extras]:
            slow = name(page) in SLOW_PAGES
            yield pytest.param(page, plain, id=name(page), marks=[pytest.mark.slow] * slow)
        if with_extras:
            yield pytest.param(page, with_extras, id=f"{name(page)}-extras", marks=pytest.mark.slow)


@pytest.mark.parametrize(("page", "chosen"), list(cases()))
def test_the_blocks_run_and_print_what_is_shown(page, chosen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # NumPy compiles nothing. test_package.py runs the README on Numba too.
    monkeypatch.setenv("TENSORWIRE_BACKEND", "numpy")
    names, variables = {}, {"TENSORWIRE_BACKEND": "numpy"}
    with contextlib.ExitStack() as stack:
        # The README and the guides must work as they stand.
        if page != README and page.parent.name != "guides":
            names = {"np": np, "tensorwire": tensorwire}
            # A server takes a second to start, and only the client's page needs an address.
            connect = tensorwire.local if name(page) == "docs/client.md" else tensorwire.embedded
            names["client"] = stack.enter_context(connect(data_dir=tmp_path / "data"))
        if name(page) in SERVED:
            variables["TENSORWIRE_TOKEN"] = "page-token"
            variables["TENSORWIRE_SERVER"] = stack.enter_context(Server(env=variables)).address
        manual.run(chosen, names, variables)


@pytest.mark.parametrize(("source", "shown"), [("false\ntrue\n", None), ("echo 1\n", "2\n")])
def test_a_failed_command_or_another_output_is_noticed(source, shown, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(AssertionError):
        manual.run([manual.Block("sh", source, shown)], {}, {})


@pytest.mark.parametrize(("path", "start"), NOT_RUN)
def test_a_block_that_cannot_run_names_only_what_exists(path, start):
    (source,) = (b.source for b in blocks(ROOT / path) if b.source.startswith(start))
    subprocess.run(["bash", "-n"], input=source, text=True, check=True)
    for file in re.findall(r"docker/[\w./-]+", source):
        assert (ROOT / file).exists()
        for each in (ROOT / file).glob("*.yaml") if (ROOT / file).is_dir() else [ROOT / file]:
            assert each.suffix != ".yaml" or yaml.safe_load(each.read_text())
    for file, service in re.findall(r"compose -f (\S+) up (\w+)", source):
        assert service in yaml.safe_load((ROOT / file).read_text())["services"]
    for target in re.findall(r"^make (\S+)", source, re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    for listed in re.findall(r"(?:EXTRAS=|\.\[)([\w,]+)", source):
        assert set(listed.split(",")) <= extras.keys()
    variables = {option.envvar for option in main.main.params} | {"TENSORWIRE_TOKEN"}
    assert set(re.findall(r"TENSORWIRE_\w+", source)) <= variables
    for flags in re.findall(r"dask worker(.*)&", source, re.DOTALL):
        worker = importlib.import_module("distributed.cli.dask_worker").main
        assert set(re.findall(r"--[\w-]+", flags)) <= flags_of(worker)


def flags_of(command):
    return {flag for option in command.params for flag in option.opts + option.secondary_opts}


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_every_other_block_is_text_or_parses(page):
    for block in blocks(page):
        assert block.language in ("python", "sh", "text", "toml"), block.source
        assert block.language != "toml" or tomllib.loads(block.source)
        assert block.language != "python" or block.shown is None


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_commands_within_sentences_exist_and_have_their_flags(page):
    programs = {"": commands, "-server": main.main, "-store": store_command.main}
    for suffix, line in re.findall(r"`tensorwire(-server|-store|) ([^`]+)`", page.read_text()):
        command, words = programs[suffix], shlex.split(line)
        while isinstance(command, click.Group) and words and words[0][0].islower():
            command = command.commands[words.pop(0)]
        assert {word for word in words if word[:2] == "--"} - {"--help"} <= flags_of(command), line


def test_the_signatures_of_the_ops_name_their_parameters():
    shown = "".join(b.source for page in PAGES for b in blocks(page) if b.language == "text")
    documented = {}
    for op, parameters in re.findall(r"^(\w+)\(([^)]*)\)\s+->", shown, re.MULTILINE):
        documented.setdefault(op, re.findall(r"(?:^|,)\s*(\w+)", parameters))
    assert {"knn", "matmul", "dbscan"} <= documented.keys()
    for op, names in documented.items():
        taken = inspect.signature(getattr(tensorwire.Client, op)).parameters
        assert names == [each for each in taken if each not in ("self", "timeout", "progress")], op


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target}#{anchor}"


def test_the_index_leads_to_every_page():
    indexes = DOCS / "README.md", DOCS / "ops/README.md"
    listed = {target for index in indexes for target, _ in links(index)}
    assert {page.resolve() for page in PAGES[1:]} - listed <= {indexes[0].resolve()}


def test_the_changelog_and_the_image_tags_have_the_version():
    version = tensorwire.__version__
    assert re.search("^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == version
    files = [*PAGES, *(file for file in (ROOT / "docker").rglob("*") if file.is_file())]
    text = "".join(file.read_text() for file in files)
    assert set(re.findall(r"tensorwire:([\d.]*)-?(?:cpu|cuda|dask)", text)) == {version}
