"""Kubernetes quantities in, readable figures out."""

import re

from layerwise.api.errors import InputError

MIB = 2**20
GIB = 2**30

_QUANTITY = re.compile(r"\+?((?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,2})?)([KMGTPE]i|[numkMGTPE]?)")
_SUFFIXES = {"n": 1e-9, "u": 1e-6, "m": 1e-3, "": 1.0}
_SUFFIXES |= {suffix: 1e3**power for power, suffix in enumerate("kMGTPE", start=1)}
_SUFFIXES |= {f"{suffix}i": 1024.0**power for power, suffix in enumerate("KMGTPE", start=1)}


def quantity(value: object, where: str) -> float:
    """`kubernetes.utils` has this too, but importing that package takes longer than planning does."""
    match = _QUANTITY.fullmatch(str(value).strip())
    if match is None:
        raise InputError(f"{where}: expected a quantity such as 500m or 4Gi, got {value!r}")
    return round(float(match[1]) * _SUFFIXES[match[2]], 9)


def _scaled(value: float, units: tuple[str, ...], step: int = 1000) -> str:
    for unit in units:
        if value < 999.5 or unit == units[-1]:
            break
        value /= step
    return f"{value:.3g}{unit}" if value < 999.5 else f"{value:,.0f}{unit}"


def show_bytes(count: float) -> str:
    return _scaled(count, (" B", " kB", " MB", " GB", " TB"))


def show_memory(count: float) -> str:
    return _scaled(count / MIB, (" MiB", " GiB", " TiB"), 1024)


def show_count(count: float) -> str:
    return _scaled(count, ("", "k", "M", "G", "T"))


def show_seconds(seconds: float) -> str:
    return _scaled(seconds * 1e6, (" µs", " ms", " s"))


def counted(count: float, noun: str) -> str:
    return f"{count:g} {noun}{'' if count == 1 else 's'}"
