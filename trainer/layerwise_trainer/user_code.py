"""Importing and calling the code that a manifest names."""

import importlib
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from layerwise.api.errors import InputError, LayerwiseError


def import_module(name: str, folder: Path, field: str) -> ModuleType:
    """A module from the manifest's folder, or else an installed one."""
    name = name.removesuffix(".py").removeprefix("./").replace("/", ".")
    home = str(folder.resolve())
    sys.path[:] = [home, *(entry for entry in sys.path if entry != home)]
    # One process may load several jobs whose folders each have a module of this name.
    own = Path(home, f"{name}.py")
    if own.is_file() and getattr(sys.modules.get(name), "__file__", str(own)) != str(own):
        del sys.modules[name]
    importlib.invalidate_caches()
    with blamed_on(f"{field}: cannot import {name} from {folder} or the installed packages"):
        return importlib.import_module(name)


def import_object(reference: str, folder: Path, field: str) -> Any:
    """What `module:name` refers to."""
    module_name, _, name = reference.rpartition(":")
    if not module_name or not name:
        raise InputError(f"{field}: expected module:function, got {reference!r}")
    module = import_module(module_name, folder, field)
    if not callable(found := getattr(module, name, None)):
        raise InputError(f"{field}: {module.__file__} has no function {name!r}")
    return found


class _Diverted:
    """The standard output, except that the thread that made it writes to the standard error."""

    def __init__(self) -> None:
        self.original, self._thread = sys.stdout, threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr if threading.get_ident() == self._thread else self.original, name)


@contextmanager
def printing_aside() -> Iterator[None]:
    """Keeps what this thread prints off the standard output, on which another may be writing JSON or reports."""
    diverted: Any = _Diverted()
    sys.stdout = diverted
    try:
        yield
    finally:
        if sys.stdout is diverted:
            sys.stdout = diverted.original


@contextmanager
def blamed_on(subject: str) -> Iterator[None]:
    """Turns whatever users' code, or Keras on users' values, raises into one line that says where."""
    try:
        yield
    except LayerwiseError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{subject}: {type(error).__name__}: {_gist(error)}{_users_line(error)}") from None


def _gist(error: BaseException) -> str:
    # Keras wraps messages in terminal markup and appends every argument, or the whole configuration.
    text = str(error).replace("\x1b[1m", "").replace("\x1b[0m", "").rpartition("Exception encountered: ")[2]
    for tail in ("Arguments received by", "Full object config", "Traceback (most recent call last)"):
        text = text.partition(tail)[0]
    return " ".join(text.split())[:450]


def _users_line(error: BaseException) -> str:
    libraries = (
        "site-packages",
        "dist-packages",
        "layerwise_trainer",
        "<",
        "__autograph",
        str(Path(traceback.__file__).parent),
    )
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not any(part in f.filename for part in libraries)]
    return f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
