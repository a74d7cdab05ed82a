"""Which part of a dataset is the batch, and what is wrong with the way it was delivered."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from boxaudit.checking.history import History
from boxaudit.datasets.reading import DatasetFiles
from boxaudit_core import geometry, rules
from boxaudit_core.duplicates.leakage import Duplicates
from boxaudit_core.errors import BoxauditError
from boxaudit_core.formats.files import normal
from boxaudit_core.formats.image_finder import is_mask
from boxaudit_core.formats.recognising import format_of
from boxaudit_core.records import Dataset, Finding, Sample
from boxaudit_core.runtime.progress import counted


@dataclass(frozen=True)
class Batch:
    dataset: Dataset
    notes: tuple[str, ...] = ()


def whole(files: DatasetFiles, now: Dataset) -> Batch:
    """Images that lie apart from the labelled ones, or beside one split's labels, may be there for another reason."""
    folders = {sample.path.parent for sample in now.samples if sample.path}
    wanted = Path(files.dataset).is_dir() or now.format == "yolo"
    stray = [image for image in now.unlabelled if wanted and image.parent in folders]
    return Batch(replace(now, findings=(*now.findings, *_unlabelled(stray, now))))


def changed(files: DatasetFiles, now: Dataset, history: History) -> Batch:
    """The images that were added or replaced, or whose labels differ in more than their order and ids."""
    label_files = {normal(now.root / sample.file) for sample in now.samples if sample.file}
    if unseen := [file for file in label_files - history.seen if file.exists() and file.resolve() not in history.seen]:
        raise BoxauditError(f"git does not see {min(unseen)}, so --since cannot tell what has changed in it.")
    with history.earlier(replace(files, format=now.format)) as (old, mirror):
        old = old or replace(now, samples=(), findings=(), unlabelled=(), class_ids=None)
    before = {sample.name: sample for sample in old.samples}

    def is_new(sample: Sample) -> bool:
        earlier = before.get(sample.name)
        if earlier is None or not _same_labels(earlier, sample) or bool(earlier.path) != bool(sample.path):
            return True
        return bool(sample.path) and history.touched(normal(sample.path or Path()))

    samples = tuple(filter(is_new, now.samples))
    names, known = {sample.name for sample in samples}, Counter(map(_essence, old.findings))
    fresh = Counter(map(_essence, now.findings)) - known
    findings = [found for found in now.findings if found.image in names or _essence(found) in fresh]
    stray_before = {history.top / p.relative_to(mirror) if p.is_relative_to(mirror) else p for p in old.unlabelled}
    stray = [image for image in now.unlabelled if image not in stray_before]
    findings += [*_unlabelled(_less_other_files(stray, files), now), *_reordered(old, now, before)]
    notes = []
    if gone := len(before.keys() - {sample.name for sample in now.samples}):
        notes.append(f"The dataset has lost {counted(gone, 'image')}.")
    if any(sample.path and normal(sample.path) not in history.seen for sample in now.samples):
        notes.append("git does not see all of the images, so one that was replaced under its old name goes unnoticed.")
    batch = replace(now, samples=samples, findings=tuple(findings), counts={})
    if not samples and not findings and not gone:
        _require_nothing_unread(files, now, history, label_files)
    return Batch(batch, tuple(notes))


def leaks(batch: Dataset, whole: Dataset, group_by: str | None) -> Iterator[Finding]:
    """One for each group that spans splits and has an image of the batch."""
    files = {sample.name: sample.file for sample in batch.samples}
    for leak in Duplicates(whole, group_by).leaks():
        if own := [name for names in leak.splits.values() for name in names if name in files]:
            told = f"Near-duplicates lie in {' and '.join(leak.splits)}, such as {' and '.join(leak.pair)}: {leak.why}."
            yield rules.finding("leakage", told, own[0], files[own[0]])


def _same_labels(a: Sample, b: Sample) -> bool:
    first, second = (
        [(one.xyxy, one.category, one.crowd, one.difficult, one.fault) for one in s.labels] for s in (a, b)
    )

    def loosely(labels: list[Any]) -> list[str]:
        return sorted(ascii((geometry.rounded(xyxy), rest)) for xyxy, *rest in labels)

    return first == second or loosely(first) == loosely(second)


def _essence(found: Finding) -> tuple[object, ...]:
    """Less the places in a file, which move with every edit above them."""
    return found.code, found.image, found.file, re.sub(r"\[\d+]", "", found.message)


def _unlabelled(images: Iterable[Path], dataset: Dataset) -> Iterator[Finding]:
    told = "The image came with no labels. " + (
        "If it shows no object, give it an empty label file." if dataset.format == "yolo" else "No label file lists it."
    )
    names = {sample.path: sample.name for sample in dataset.samples}
    for image in (image for image in images if not is_mask(image) and (image in names or dataset.format != "yolo")):
        file = Path(os.path.relpath(image, dataset.root)).as_posix()
        yield rules.finding("no_label_file", told, names.get(image, file), file)


def _less_other_files(images: list[Path], files: DatasetFiles) -> list[Path]:
    """Where one split's file was named, less the images that the files beside it list."""
    named = Path(files.dataset)
    if images and named.suffix.lower() in (".json", ".xml"):
        text = b"".join(other.read_bytes() for other in named.parent.glob(f"*{named.suffix}") if other != named)
        listed = set(re.split(rb'["/\\]', text))
        return [image for image in images if os.fsencode(image.name) not in listed]
    return images


def _reordered(old: Dataset, now: Dataset, before: dict[str, Sample]) -> Iterator[Finding]:
    """Numbers that now stand for other classes, under labels that were not renumbered with them."""
    then, ids = old.class_ids or {}, now.class_ids or {}
    moved = {(name, ids[id]) for id, name in then.items() if ids.get(id, name) != name}
    # A class that was only given a new name has not moved.
    moved = {(was, is_now) for was, is_now in moved if was in ids.values() or is_now in then.values()}
    turned: Counter[tuple[str, str]] = Counter()
    for sample in (sample for sample in now.samples if moved and sample.name in before):
        earlier = {label.xyxy: label.category for label in before[sample.name].labels}
        turned.update(two for one in sample.labels if (two := (earlier.get(one.xyxy, ""), one.category)) in moved)
    if turned:
        examples = ", ".join(f"{count:,} {was} into {is_now}" for (was, is_now), count in turned.most_common(5))
        yield rules.finding(
            "classes_reordered", f"The class list was reordered and the labels were not: it turns {examples}."
        )


def _require_nothing_unread(files: DatasetFiles, now: Dataset, history: History, read: set[Path]) -> None:
    """Label files that changed but are no part of what was read, as in a new folder that data.yaml lacks."""
    named = Path(files.dataset)
    if files.split is None and (named.is_dir() or now.format == "yolo"):
        folder, kinds = named if named.is_dir() else named.parent, {file.suffix for file in read}
        for file in sorted((history.added | history.changed) - read):
            if file.suffix in kinds and file.is_relative_to(folder) and file.exists() and format_of(file) == now.format:
                raise BoxauditError(f"Nothing was checked, though {file} has changed: it is no part of the dataset.")
