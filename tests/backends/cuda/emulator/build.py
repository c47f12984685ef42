"""Compiles kernel source for the CPU, and keeps the libraries by a hash of all that shaped them."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

from tests.backends.cuda.sanitizers import SANITIZED

HERE = Path(__file__).parent
CACHE = HERE.parents[3] / "build" / "emulator"

_COMMON = ["-std=gnu++17", "-shared", "-fPIC", "-pipe", "-fno-exceptions", "-fcf-protection=none"]
_RUNTIME = ["-O2", "-U_FORTIFY_SOURCE"]
# The least optimisation at which g++ fuses multiplies and adds. The process already has libm.
_KERNEL = ["-O1", "-fexpensive-optimizations", "-ffp-contract=fast", "-march=native", "-nostdlib"]
_KERNEL += ["-fno-strict-aliasing", "-fno-math-errno", "-fno-threadsafe-statics", "-w"]
if SANITIZED:
    _KERNEL += ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


class Parameter(ctypes.Structure):
    _fields_ = (("is_pointer", ctypes.c_bool), ("kind", ctypes.c_char), ("size", ctypes.c_ubyte))


class Entry(ctypes.Structure):
    _fields_ = (
        ("call", ctypes.c_void_p),
        ("parameters", ctypes.POINTER(Parameter)),
        ("count", ctypes.c_int),
    )


@functools.cache
def runtime():
    """The scheduler's ``emulator_launch``."""
    text = _read("runtime.cpp").replace('#include "runtime.h"', _read("runtime.h"))
    launch = ctypes.CDLL(_library(text, _RUNTIME), ctypes.RTLD_GLOBAL).emulator_launch
    launch.argtypes = [*[ctypes.c_void_p] * 4, ctypes.c_int, ctypes.c_int]
    launch.restype = ctypes.c_char_p
    return launch


@functools.cache
def entry(variant):
    """A variant's `Entry`."""
    runtime()
    name = variant.expression
    text = "\n".join(
        [
            _read("runtime.h"),
            # ASan guards a template's static variables only if they are private to the library.
            "namespace {",
            _read("builtins.h"),
            _with_poisoned_shared_memory(variant.kernel.source.text),
            _read("entry.h"),
            "}",
            f'extern "C" const auto emulator_entry = emulator::EntryOf<&{name}>::ENTRY;',
        ]
    )
    return Entry.in_dll(ctypes.CDLL(_library(text, _KERNEL)), "emulator_entry")


def _with_poisoned_shared_memory(text):
    def declare(found):
        bare = re.sub(r"\[[^]]*\]|<[^;]*>|\([^)]*\)", " ", found[1])
        names = [declarator.split()[-1] for declarator in bare.split(",")]
        poison = " ".join(f"POISON_ONCE_A_BLOCK({name})" for name in names)
        return f"static {found[1]}; {poison}"

    text = re.sub(r"//.*", "", text)
    return re.sub(r"__shared__ ([^;]*);", declare, text)


def _read(name):
    return f'#line 1 "{name}"\n{(HERE / name).read_text("utf-8")}'


@functools.cache
def _compiler_and_cpu():
    return _compile("", ["-march=native", "-dM", "-E"])


def _library(text, flags):
    flags = [*_COMMON, *flags]
    digest = hashlib.sha256(f"{_compiler_and_cpu()}{flags}{text}".encode()).hexdigest()
    path = CACHE / f"{digest[:24]}.so"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        # Renamed into place, so that another process never loads half a library.
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            _compile(text, [*flags, "-o", f"{folder}/new.so"])
            Path(folder, "new.so").replace(path)
    return str(path)


def _compile(text, flags):
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    command = ["g++", *flags, "-x", "c++", "-", "-lgcc"]
    done = subprocess.run(command, input=text, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr[:4000]
    return done.stdout
