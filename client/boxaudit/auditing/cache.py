"""What an audit keeps in its folder, so that the next does only what has changed. It is safe to delete."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from boxaudit_core.errors import BoxauditError, ModelChanged
from boxaudit_core.records import Backend, Dataset, Inspection, ModelInfo, Query, codec
from boxaudit_core.runtime import hashing
from boxaudit_core.runtime.storage import write_atomically
from boxaudit_engine.model.folder import model_digest


class InspectionCache:
    def __init__(self, audit: Path) -> None:
        folder = audit / ".cache"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ".gitignore").write_text("*\n")
        self._fit, self._answers = folder / "fit.json", folder / "inspections"

    def note_fit(self, model: Path, recipe: str, dataset: Dataset) -> None:
        note = {"key": [model_digest(model), recipe], "marks": [sorted(marks) for marks in _marks(dataset)]}
        write_atomically(self._fit, json.dumps(note).encode())

    def changed_since_fit(self, model: Path, recipe: str, dataset: Dataset) -> float | None:
        """The share of the images or of the labels, whichever is more. None if that is not the model noted."""
        with suppress(OSError, ValueError, KeyError):
            note = json.loads(self._fit.read_bytes())
            if note["key"] == [model_digest(model), recipe]:
                pairs = zip(map(set, note["marks"]), _marks(dataset), strict=True)
                return max(1 - len(then & now) / max(len(then), len(now), 1) for then, now in pairs)
        return None

    @contextmanager
    def remembering(self, backend: Backend) -> Iterator[Backend]:
        """Each answer is written as it comes, so an audit that was stopped goes on where it was."""
        with self._answers.open("a+b") as file:
            remembered = _Remembering(backend, file)
            try:
                yield remembered
            except ModelChanged:
                file.truncate(0)
                raise
        write_atomically(self._answers, b"".join(remembered.used.values()))


class _Remembering:
    """The file has a line for each answer: its key, a space, and the inspection."""

    def __init__(self, backend: Backend, file: BinaryIO) -> None:
        self._backend, self._identity, self._file = backend, backend.model().identity, file
        file.seek(0)
        self._known = {line.partition(b" ")[0]: line for line in file}
        self.used: dict[bytes, bytes] = {}
        # A crash may have cut the last line short.
        file.write(b"\n")

    def model(self) -> ModelInfo:
        return self._backend.model()

    def ready(self) -> bool:
        return self._backend.ready()

    def inspect_batch(self, queries: Sequence[Query]) -> list[Inspection | BoxauditError]:
        keys = [self._key(query) for query in queries]
        recalled = [self._recall(key) for key in keys]
        wanted = [query for query, known in zip(queries, recalled, strict=True) if not known]
        fresh = iter(self._backend.inspect_batch(wanted))
        return [known or self._keep(key, next(fresh)) for key, known in zip(keys, recalled, strict=True)]

    def _key(self, query: Query) -> bytes:
        # Where a label stands in its file changes with every label before it, and changes no proposal.
        labels = [replace(label, file=None, place=None) for label in query.labels]
        asked = self._identity, hashing.digest(query.image), query.name, labels, query.method, query.thresholds
        return hashing.digest(ascii(asked).encode()).encode()

    def _recall(self, key: bytes) -> Inspection | None:
        with suppress(KeyError, ValueError, TypeError):
            inspection = codec.read_inspection(json.loads(self._known[key].partition(b" ")[2]))
            self.used[key] = self._known[key].rstrip() + b"\n"
            return inspection
        return None

    def _keep(self, key: bytes, result: Inspection | BoxauditError) -> Inspection | BoxauditError:
        if isinstance(result, Inspection):
            plain = codec.write_inspection(replace(result, findings=()))
            self.used[key] = b"%s %s\n" % (key, json.dumps(plain).encode())
            self._file.write(self.used[key])
            self._file.flush()
        return result


def _marks(dataset: Dataset) -> tuple[set[str], set[str]]:
    """A short hash for each image, and for each label."""

    def mark(*facts: object) -> str:
        return hashlib.blake2b(ascii(facts).encode(), digest_size=6).hexdigest()

    images = {mark(s.name, s.size_wh, s.path and s.path.stat().st_size) for s in dataset.samples}
    return images, {mark(s.name, label.category, label.xyxy) for s in dataset.samples for label in s.labels}
