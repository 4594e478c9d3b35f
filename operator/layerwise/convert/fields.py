"""Bookkeeping that makes sure no field of a TFJob is dropped silently."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from layerwise.api.errors import InputError

MAX_VALUES = 200_000
MAX_DEPTH = 64


@dataclass
class Ledger:
    """What did not carry over unchanged from one TFJob."""

    droppable: Collection[str] = ()
    notes: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)

    def note(self, path: str, text: str) -> None:
        self.notes.append(f"{path}: {text}")

    def refuse(self, path: str, reason: str) -> None:
        if path in self.droppable:
            self.note(path, "left out, as --drop asks")
        else:
            self.refused[path] = reason


class Fields:
    """A mapping whose fields are taken one by one, so that those left over can be refused.

    Names match in any letter case and with or without underscores, as they did in the early operators.
    """

    def __init__(self, value: object, path: str, ledger: Ledger) -> None:
        self.path = path
        self.ledger = ledger
        self._left = dict(as_mapping(value, path))

    def take(self, *names: str) -> Any:
        """The value of the field that has one of these names, or None."""
        wanted = {_fold(name) for name in names}
        keys = [key for key in self._left if _fold(key) in wanted]
        if len(keys) > 1:
            raise InputError(f"{self.path} has both {keys[0]} and {keys[1]}; keep one")
        return self._left.pop(keys[0]) if keys else None

    def child(self, name: str) -> "Fields":
        return Fields(self.take(name), self.path_of(name), self.ledger)

    def path_of(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def refuse_rest(self, reasons: dict[str, str] | None = None) -> None:
        """Refuse what nobody took. A switch that is off, or an empty value, asks for nothing."""
        known = {_fold(name): reason for name, reason in (reasons or {}).items()}
        for key, value in self._left.items():
            if value is not False and value not in ("", [], {}):
                self.ledger.refuse(self.path_of(key), known.get(_fold(key), "a TrainingJob has no such field"))


def as_mapping(value: object, path: str) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise InputError(f"{path}: expected a mapping, got {repr(value)[:60]}")
    return value


def as_list(value: object, path: str) -> list[Any]:
    if value is None:
        return []
    if not isinstance(value, list):
        raise InputError(f"{path}: expected a list, got {repr(value)[:60]}")
    return value


def without_nulls(document: dict[str, Any]) -> dict[str, Any]:
    """A copy with no null fields, which Kubernetes reads as absent, and no parts shared through YAML aliases."""
    count = 0

    def copy(value: Any, depth: int) -> Any:
        nonlocal count
        count += 1
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise InputError(f"it has more than {MAX_VALUES:,} values or {MAX_DEPTH} levels")
        if isinstance(value, dict):
            return {str(key): copy(item, depth + 1) for key, item in value.items() if item is not None}
        return [copy(item, depth + 1) for item in value] if isinstance(value, list) else value

    return dict(copy(document, 0))


def _fold(name: str) -> str:
    return name.replace("_", "").lower()
