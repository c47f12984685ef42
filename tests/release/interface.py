"""The public interface as facts, one to a line. A later release may only add to them."""

import inspect
import re
import subprocess
import urllib.request

import click

import tensorwire
from tests.support.servers import Server, clean_environment, server_command

# How Click marks an option that has no default differs between its versions.
_PLAIN_DEFAULTS = (str, int, float)


def library():
    for name in tensorwire.__all__:
        yield from _public(name, getattr(tensorwire, name))
    for reason in tensorwire.Reason:
        yield f"Reason.{reason.name} is {reason.value}"


def sklearn():
    import tensorwire.sklearn

    transformer = tensorwire.sklearn.KNeighborsTransformer
    yield from _signature("KNeighborsTransformer", transformer)
    for method in ("fit", "kneighbors", "transform"):
        yield from _signature(f"KNeighborsTransformer.{method}", getattr(transformer, method))


def torch():
    import tensorwire.torch

    for name in tensorwire.torch.__all__:
        yield from _signature(f"torch.{name}", getattr(tensorwire.torch, name))


def _public(name, value):
    yield f"{name} exists"
    if value is tensorwire.Reason:
        return
    if inspect.isfunction(value):
        yield from _signature(name, value)
    if not inspect.isclass(value):
        return
    yield from _signature(name, value)
    if issubclass(value, tuple):  # One more field would break every caller that unpacks it.
        yield f"{name} unpacks as {', '.join(value._fields)}"
    elif issubclass(value, Exception):
        yield f"{name} has the code {value.code} and the reason {value.default_reason}"
        yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-2])
    for method, function in inspect.getmembers(value, inspect.isfunction):
        if not method.startswith("_") or method.endswith(("enter__", "exit__")):
            kind = "awaited" if inspect.iscoroutinefunction(function) else "called"
            yield f"{name}.{method} is {kind}"
            yield from _signature(f"{name}.{method}", function)


def _signature(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    required = []
    for place, parameter in enumerate(parameters):
        how = parameter.kind.description
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            how = f"keyword or argument {place}"
        if parameter.default is not parameter.empty:
            yield f"{name} takes {parameter.name}={parameter.default!r}: {how}"
            continue
        yield f"{name} takes {parameter.name}: {how}"
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            required.append(parameter.name)
    yield f"{name} requires {', '.join(required) or 'nothing'}"


def command_line():
    from tensorwire.cli.app import commands

    for name, command in {"tensorwire": commands, **commands.commands}.items():
        arguments = [each for each in command.params if isinstance(each, click.Argument)]
        yield f"{name} takes {len(arguments)} arguments"
        yield f"{name} requires {sum(each.required for each in command.params)} parameters"
        for option in command.params:
            if isinstance(option, click.Option):
                yield from _option(name, option)


def _option(command, option):
    for flag in option.opts + option.secondary_opts:
        yield f"{command} {flag} takes {'no' if option.is_flag else 'a'} value"
    name = f"{command} {option.opts[0]}"
    if option.envvar:
        yield f"{name} reads {option.envvar}"
    if type(option.default) in _PLAIN_DEFAULTS:
        yield f"{name} defaults to {option.default}"
    for choice in getattr(option.type, "choices", ()):
        yield f"{name} may be {choice}"


def server_flags():
    """From ``--help``, since the server's modules are free to change."""
    text = subprocess.check_output(server_command("--help"), env=clean_environment(), text=True)
    for entry in re.split(r"\n  (?=-)", text)[1:]:
        usage = re.split(r"\s{2,}", entry)[0]
        flags, words = re.findall(r"(?<!\S)-[\w-]+", usage), " ".join(entry.split())
        takes_value = not usage.split()[-1].startswith("-")
        for flag in flags:
            yield f"{flag} takes {'a' if takes_value else 'no'} value"
        for choices in re.findall(r"\[(\w+(?:\|\w+)+)\]", usage):
            yield from (f"{flags[0]} may be {choice}" for choice in choices.split("|"))
        for variable in re.findall(r"env var: (\w+)", words):
            yield f"{flags[0]} reads {variable}"
        for default in re.findall(r"default: ([^;\]]+)", words) if takes_value else ():
            yield f"{flags[0]} defaults to {default}"


def metrics():
    """The series after one call that succeeds and one that fails."""
    with Server("--metrics-listen", "127.0.0.1:0") as server, server.client() as client:
        client.max_abs([1.0])
        try:
            client.get("absent")
        except tensorwire.NotFoundError:
            client.info()  # By its end the calls before it have been counted.
        address = re.search(r"metrics on (\S+)", server.log)[1]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{address}/metrics") as page:
            lines = page.read().decode().splitlines()
    for line in lines:
        if "_created" in line or "get_server_info" in line:
            continue
        if line.startswith("# TYPE tensorwire"):
            yield line.removeprefix("# TYPE ")
        elif line.startswith(("tensorwire", "process")):
            yield line.rpartition(" ")[0]


PARTS = {
    part.__name__: part for part in (library, sklearn, torch, command_line, server_flags, metrics)
}
