"""What each step came to, kept in a file from one command to the next."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from enum import Enum
from pathlib import Path


class Outcome(str, Enum):
    PASSED = "passed"
    FAILED = "failed"
    # A case that needs more ranks than it was allowed.
    DEFERRED = "deferred"
    SKIPPED = "skipped"
    PENDING = "pending"


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    note: str = ""
    seconds: float = 0
    output: str = field(default="", repr=False)


def digest(words: Iterable[object], files: Iterable[Path] = ()) -> str:
    """It reads contents and not times, which copying the sources to a machine may change."""
    hashed = hashlib.sha256(repr([str(word) for word in words]).encode())
    for file in files:
        hashed.update(file.name.encode() + file.read_bytes())
    return hashed.hexdigest()


def write_whole(file: Path, text: str) -> None:
    """A command may be killed at any moment, and must leave the old text or the new."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f"{file.name}.new")
    draft.write_text(text)
    draft.replace(file)


class Results:
    """A result is kept with a digest of its step's inputs, and counts only while they are equal."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._entries = json.loads(file.read_text()) if file.exists() else {}

    def get(self, name: str, inputs: str) -> Result:
        kept_inputs, fields = self._entries.get(name, (None, None))
        if kept_inputs != inputs:
            return Result(Outcome.PENDING)
        return Result(**fields | {"outcome": Outcome(fields["outcome"])})

    def put(self, name: str, inputs: str, result: Result) -> None:
        self._entries[name] = (inputs, asdict(result))
        self._save()

    def forget(self, is_chosen: Callable[[str], bool]) -> None:
        self._entries = {name: kept for name, kept in self._entries.items() if not is_chosen(name)}
        self._save()

    def _save(self) -> None:
        write_whole(self._file, json.dumps(self._entries))
