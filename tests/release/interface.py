"""The public interface: for each name, facts that a later release may only add to."""

import dataclasses
import inspect
import re
import subprocess
import urllib.request

import click
from prometheus_client.parser import text_string_to_metric_families

import tensorwire
from tests.support.servers import Server, clean_environment, server_command

# The one fact that may shrink: what a caller must give.
REQUIRES = "requires"
# How Click marks an option that has no default differs between its versions.
_PLAIN_DEFAULTS = (str, int, float)
# Users get these from a client, and never make one.
_MADE_BY_A_CLIENT = ("Collection", "Pipeline", "Value", "Deferred", "Hits")


def documented(names, words):
    """Those of ``names`` whose last part is one of the manual's ``words``, on a line each."""
    return {
        name: "; ".join(facts)
        for name, facts in names.items()
        if (last := re.split(r"[. ]", name)[-1]) in words or last.endswith("__")
    }


def library():
    names = {f"Reason.{reason.name}": [f"is {reason.value}"] for reason in tensorwire.Reason}
    for name in sorted({*tensorwire.__all__} - {"Reason"}):
        names |= _public(name, getattr(tensorwire, name))
    return names


def sklearn():
    from tensorwire.sklearn import KNeighborsTransformer

    return _own_methods(KNeighborsTransformer)


def langchain():
    from tensorwire.langchain import TensorwireVectorStore

    return _own_methods(TensorwireVectorStore)


def torch():
    import tensorwire.torch

    return {name: _call(getattr(tensorwire.torch, name)) for name in tensorwire.torch.__all__}


def _own_methods(kind):
    """The others belong to the library that it extends, and change with that."""
    return {kind.__name__: _call(kind)} | {
        f"{kind.__name__}.{name}": _call(method)
        for name, method in inspect.getmembers(kind, inspect.isroutine)
        if name[0] != "_" and method.__module__.startswith("tensorwire")
    }


def _public(name, value):
    facts = ["exists"] if name.endswith(_MADE_BY_A_CLIENT) else _call(value)
    if not inspect.isclass(value):
        return {name: facts}
    if issubclass(value, tuple):  # One more field would break every caller that unpacks it.
        facts.append(f"unpacks as {', '.join(value._fields)}")
    elif issubclass(value, Exception):
        facts.append(f"has the code {value.code} and the reason {value.default_reason}")
        facts += [f"is a {base.__name__}" for base in value.__mro__[1:-2]]
    elif dataclasses.is_dataclass(value) and name not in ("Value", "Deferred"):
        facts += [f"has {field.name}" for field in dataclasses.fields(value)]
    names = {name: facts}
    for method, function in inspect.getmembers(value, inspect.isfunction):
        if not method.startswith("_") or method.endswith("enter__"):
            names[f"{name}.{method}"] = _call(function)
    return names


def _call(function):
    facts, required = ["is awaited" if inspect.iscoroutinefunction(function) else "is called"], []
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            facts.append(f"takes any {parameter.kind.description}")
            continue
        if parameter.kind is not parameter.KEYWORD_ONLY:
            facts.append(f"{parameter.name} is argument {place}")
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        else:
            facts.append(f"{parameter.name}={parameter.default!r}")
        if parameter.kind is parameter.KEYWORD_ONLY and parameter.default is parameter.empty:
            facts.append(f"takes {parameter.name}")
    return [*facts, " ".join([REQUIRES, *required])]


def command_line():
    from tensorwire.cli.app import commands
    from tensorwire_server.store_command import main as store

    return dict([*_command("tensorwire", commands), *_command("tensorwire-store", store)])


def _command(name, command):
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    options = [each for each in command.params if isinstance(each, click.Option)]
    facts = [f"takes argument {place}" for place in range(len(arguments))]
    required = [str(place) for place, each in enumerate(arguments) if each.required]
    required += [each.opts[0] for each in options if each.required]
    yield name, [*facts, " ".join([REQUIRES, *required])]
    for option in options:
        facts = [f"takes {'no' if option.is_flag else 'a'} value"]
        facts += [f"reads {option.envvar}"] * bool(option.envvar)
        facts += [f"defaults to {option.default}"] * (type(option.default) in _PLAIN_DEFAULTS)
        facts += [f"may be {choice}" for choice in getattr(option.type, "choices", ())]
        for flag in option.opts + option.secondary_opts:
            yield f"{name} {flag}", facts
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {word}", subcommand)


def server_flags():
    """From ``--help``, since the server's modules are free to change."""
    text = subprocess.check_output(server_command("--help"), env=clean_environment(), text=True)
    names = {}
    for entry in re.split(r"\n  (?=-)", text)[1:]:
        usage, words = re.split(r"\s{2,}", entry)[0], " ".join(entry.split())
        takes_value = not usage.split()[-1].startswith("-")
        facts = [f"takes {'a' if takes_value else 'no'} value"]
        for choices in re.findall(r"\[(\w+(?:\|\w+)+)\]", usage):
            facts += [f"may be {choice}" for choice in choices.split("|")]
        facts += [f"reads {variable}" for variable in re.findall(r"env var: (\w+)", words)]
        if takes_value:
            facts += [f"defaults to {each}" for each in re.findall(r"default: ([^;\]]+)", words)]
        names |= dict.fromkeys(re.findall(r"(?<!\S)-[\w-]+", usage), facts)
    return names


def metrics():
    """The series after one pipeline that succeeds and one call that fails."""
    with Server("--metrics-listen", "127.0.0.1:0") as server, server.client() as client:
        pipeline = client.pipeline()
        pipeline.run(pipeline.max_abs([1.0]))
        try:
            client.get("absent")
        except tensorwire.NotFoundError:
            client.info()  # By its end the calls before it have been counted.
        address = re.search(r"metrics on (\S+)", server.log)[1]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{address}/metrics") as page:
            families = list(text_string_to_metric_families(page.read().decode()))
    return {
        family.name + "_total" * (family.type == "counter"): [
            f"is a {family.type}",
            *sorted({fact for sample in family.samples for fact in _labels(sample.labels)}),
        ]
        for family in families
    }


def _labels(labels):
    for label, value in labels.items():
        yield f"has {label}"
        if label in ("op", "status", "memory") and value != "get_server_info":
            yield f"has {label}={value}"


PARTS = {
    part.__name__: part
    for part in (library, sklearn, torch, langchain, command_line, server_flags, metrics)
}
