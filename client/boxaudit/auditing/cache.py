"""An audit's .cache folder, which lets the next audit redo only what has changed. It is safe to delete."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from boxaudit.auditing.label_content import label_content
from boxaudit_core.errors import BoxauditError, ModelChanged
from boxaudit_core.records import Backend, Dataset, Inspection, ModelInfo, Query, codec
from boxaudit_core.runtime.hashing import digest, digest_of
from boxaudit_core.runtime.storage import write_atomically
from boxaudit_engine.model.folder import model_digest

# A fit's record holds a hash for every label, so they are cut short. A rare collision barely moves a share.
_SHORT_HASH_LENGTH = 12


class FitRecord:
    """The settings, images and labels that an audit's model was fitted with."""

    def __init__(self, audit_folder: Path) -> None:
        self._file = _make_cache_folder(audit_folder) / "fit.json"

    def write(self, model_folder: Path, settings_key: str, dataset: Dataset) -> None:
        record = {
            "model": model_digest(model_folder),
            "settings": settings_key,
            "images": sorted(_image_hashes(dataset)),
            "labels": sorted(_label_hashes(dataset)),
        }
        write_atomically(self._file, json.dumps(record).encode())

    def changed_share(self, model_folder: Path, settings_key: str, dataset: Dataset) -> float | None:
        """The share of the images or of the labels that has changed since the fit, whichever is larger.

        None if there is no readable record of this model being fitted with these settings.
        """
        try:
            record = json.loads(self._file.read_bytes())
            if record["model"] != model_digest(model_folder) or record["settings"] != settings_key:
                return None
            of_images = _changed_share(set(record["images"]), _image_hashes(dataset))
            of_labels = _changed_share(set(record["labels"]), _label_hashes(dataset))
        except (OSError, ValueError, KeyError):
            return None
        return max(of_images, of_labels)


def _image_hashes(dataset: Dataset) -> set[str]:
    """The size of an image's file stands in for its content, so that no image has to be read."""
    hashes = set()
    for sample in dataset.samples:
        file_size = sample.path.stat().st_size if sample.path else None
        hashes.add(digest_of(sample.name, sample.size_wh, file_size)[:_SHORT_HASH_LENGTH])
    return hashes


def _label_hashes(dataset: Dataset) -> set[str]:
    """Only a new class or box counts towards fitting again."""
    return {
        digest_of(sample.name, label.category, label.xyxy)[:_SHORT_HASH_LENGTH]
        for sample in dataset.samples
        for label in sample.labels
    }


def _changed_share(before: set[str], after: set[str]) -> float:
    return 1 - len(before & after) / max(len(before), len(after), 1)


class InspectionCache:
    """A backend's answers. The file has a line for each: the query's key, a space, and the inspection as JSON."""

    def __init__(self, audit_folder: Path) -> None:
        self._file = _make_cache_folder(audit_folder) / "inspections"

    @contextmanager
    def wrap(self, backend: Backend) -> Iterator[Backend]:
        """Yield a backend that passes on only the queries that are not cached.

        Each answer is appended as it comes, so an audit that was stopped resumes where it was. When the block ends
        normally, the answers that it did not use are dropped.
        """
        with self._file.open("a+b") as file:
            cached_backend = _CachedBackend(backend, file)
            try:
                yield cached_backend
            except ModelChanged:
                # Some answers came from the new model, but are filed under the old one's identity.
                file.truncate(0)
                raise
        write_atomically(self._file, b"".join(cached_backend.used_lines.values()))


class _CachedBackend:
    def __init__(self, backend: Backend, file: BinaryIO) -> None:
        self._backend = backend
        self._model_identity = backend.model().identity
        self._file = file
        file.seek(0)
        self._stored_lines = {line.partition(b" ")[0]: line for line in file}
        self.used_lines: dict[bytes, bytes] = {}
        # A crash may have cut the last line short, so start a new one.
        file.write(b"\n")

    def model(self) -> ModelInfo:
        return self._backend.model()

    def ready(self) -> bool:
        return self._backend.ready()

    def inspect_batch(self, queries: Sequence[Query]) -> list[Inspection | BoxauditError]:
        keys = [self._key(query) for query in queries]
        cached = [self._look_up(key) for key in keys]
        misses = [query for query, inspection in zip(queries, cached, strict=True) if inspection is None]
        fresh_results = iter(self._backend.inspect_batch(misses))

        results: list[Inspection | BoxauditError] = []
        for key, inspection in zip(keys, cached, strict=True):
            if inspection is not None:
                results.append(inspection)
                continue
            result = next(fresh_results)
            if isinstance(result, Inspection):
                self._store(key, result)
            results.append(result)
        return results

    def _key(self, query: Query) -> bytes:
        # Proposals quote a label's id, and a crowd's mask decides which objects need no label.
        labels = [(label.id, label.mask, label_content(label)) for label in query.labels]
        key = digest_of(self._model_identity, digest(query.image), query.name, labels, query.method, query.thresholds)
        return key.encode()

    def _look_up(self, key: bytes) -> Inspection | None:
        """None if the key has no line, or a damaged one."""
        try:
            line = self._stored_lines[key]
            inspection = codec.read_inspection(json.loads(line.partition(b" ")[2]))
        except (KeyError, ValueError, TypeError):
            return None
        self.used_lines[key] = line.rstrip() + b"\n"
        return inspection

    def _store(self, key: bytes, inspection: Inspection) -> None:
        # Findings name places in label files, which the key does not cover. An audit runs the rules itself.
        document = codec.write_inspection(replace(inspection, findings=()))
        line = b"%s %s\n" % (key, json.dumps(document).encode())
        self.used_lines[key] = line
        self._file.write(line)
        self._file.flush()


def _make_cache_folder(audit_folder: Path) -> Path:
    folder = audit_folder / ".cache"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ".gitignore").write_text("*\n")
    return folder
