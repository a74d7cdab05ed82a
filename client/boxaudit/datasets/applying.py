"""`apply`: a copy of the audited dataset with the accepted fixes in it."""

import os
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from boxaudit.datasets.reading import DatasetFiles, audited_dataset
from boxaudit.reports.report import BOX_COLUMNS, box_cells, read_report
from boxaudit.reports.spreadsheet import write_csv
from boxaudit_core.corrections import decisions, fixes
from boxaudit_core.corrections.fixes import Change
from boxaudit_core.errors import BoxauditError, DatasetError
from boxaudit_core.formats.files import files_below, normal
from boxaudit_core.formats.patching import patched
from boxaudit_core.formats.text.splices import Edit
from boxaudit_core.images import SUFFIXES
from boxaudit_core.records import Dataset
from boxaudit_core.runtime.storage import new_folder

CHANGES = "boxaudit-changes.csv"


@dataclass(frozen=True)
class Applied:
    changes: tuple[Change, ...]
    # How many label files differ from the original.
    files: int
    notes: tuple[str, ...]


def apply(
    audit: str | Path,
    *,
    out: str | Path | None = None,
    above: float | None = None,
    repair: bool = False,
    drop_masks: bool = False,
    labels_only: bool = False,
    dry_run: bool = False,
    dataset: str | Path | None = None,
    images: str | Path | None = None,
) -> Applied:
    """Copy the dataset that was audited into `audit` to the new folder `out`, with the fixes accepted in review.

    `above` adds the proposals from that probability that nobody reviewed, and `repair` the mechanical repairs.
    """
    if out is None and not dry_run:
        raise BoxauditError("Name a new folder for the fixed copy with --out, or use --dry-run.")
    report, audit = read_report(audit), Path(audit).resolve()
    if above is not None and not (0 < above <= 1 and report.method == "calibrated"):
        raise BoxauditError(
            f"--above takes a probability above 0, and a report whose scores are probabilities. Got {above}, "
            f"and a report by the method {report.method}."
        )
    files, read = audited_dataset(audit, dataset, images)
    if out is not None and Path(out).resolve().is_relative_to(Path(files.dataset).resolve()):
        raise BoxauditError(f"{out} is inside the dataset, which would then hold every label twice. Choose another.")
    wishes = fixes.wishes(report.proposals, decisions.read_decisions(audit / decisions.FILE), above)
    changes = fixes.changes(read, wishes, repair, drop_masks)
    new_files = _patched_files(read, changes)
    if out is not None and not dry_run:
        _copy(_files_to_copy(files, read, audit, labels_only), new_files, changes, read, Path(out))
    return Applied(tuple(changes), len(new_files), tuple(_notes(files, read, changes, bool(wishes) or repair)))


def _patched_files(dataset: Dataset, changes: Sequence[Change]) -> dict[Path, bytes]:
    samples, edits = {sample.name: sample for sample in dataset.samples}, defaultdict(list)
    for change in (change for change in changes if not change.held):
        sample = samples[change.image]
        edits[normal(dataset.root / (sample.file or ""))].append(Edit(sample, change.before, change.after))
    new_files = {}
    for file, own in edits.items():
        try:
            new_files[file] = patched(file.read_bytes() if file.exists() else b"", own, dataset)
        except ValueError as error:
            raise DatasetError(f"{file} cannot be patched: {error}. Nothing was written.") from error
    return new_files


def _files_to_copy(files: DatasetFiles, dataset: Dataset, audit: Path, labels_only: bool) -> list[Path]:
    """The dataset's folder. A label file that was named alone comes with its images, if they are near it."""
    given = Path(files.dataset)
    folder = given if given.is_dir() else given.parent if dataset.format == "yolo" else None
    own = [normal(file) for file in files_below(folder)] if folder else [normal(given)]
    audit_files = {normal(file) for file in files_below(audit)} if not given.is_relative_to(audit) else set()
    labels = [normal(dataset.root / sample.file) for sample in dataset.samples if sample.file]
    top = Path(os.path.commonpath([dataset.root, *own, *labels]))
    pictures = [normal(s.path) for s in dataset.samples if s.path and normal(s.path).is_relative_to(top)]
    wanted = dict.fromkeys([*(file for file in own if file not in audit_files), *labels, *pictures])
    return [file for file in wanted if file.exists() and not (labels_only and file.suffix.lower() in SUFFIXES)]


def _copy(
    files: Sequence[Path], new_files: dict[Path, bytes], changes: Sequence[Change], dataset: Dataset, out: Path
) -> None:
    top = Path(os.path.commonpath([dataset.root, *files, *new_files]))
    with new_folder(out) as draft:
        for file in dict.fromkeys([*files, *new_files]):
            (target := draft / file.relative_to(top)).parent.mkdir(parents=True, exist_ok=True)
            if file in new_files:
                target.write_bytes(new_files[file])
            else:
                shutil.copyfile(file, target)
        _write_changes(draft / CHANGES, changes, dataset)


def _write_changes(file: Path, changes: Sequence[Change], dataset: Dataset) -> None:
    """It names no reviewer and no path outside the dataset, so that it can be published."""
    label_files = {sample.name: sample.file for sample in dataset.samples}

    def row(change: Change) -> tuple[object, ...]:
        old, new = change.before, change.after
        where = change.image, label_files[change.image], old and old.place, old and old.id
        boxes = (cell for one in (old, new) for cell in (one and one.category, *box_cells(one.xyxy if one else None)))
        return "held back" if change.held else change.action, *where, *boxes, change.why, change.held

    labels = (f"{when}_{column}" for when in ("old", "new") for column in ("category", *BOX_COLUMNS))
    write_csv(file, ["action", "image", "file", "place", "annotation_id", *labels, "why", "note"], map(row, changes))


def _notes(files: DatasetFiles, dataset: Dataset, changes: Sequence[Change], asked: bool) -> list[str]:
    made, notes = [change for change in changes if not change.held], []
    if not asked:
        notes.append("No fix has been accepted yet. Use `boxaudit review`, or --above or --repair.")
    if dropped := sum(bool(change.moves and change.before and change.before.shaped) for change in made):
        notes.append(f"{dropped:,} moved boxes lost their mask, polygon or rotation.")
    added = sum(change.before is None for change in made)
    if added and any(label.shaped for sample in dataset.samples for label in sample.labels):
        notes.append(f"The {added:,} added labels are plain boxes, where others have a mask, polygon or rotation.")
    if dataset.format == "yolo":
        folder = Path(files.dataset) if Path(files.dataset).is_dir() else Path(files.dataset).parent
        lists = (file for file in folder.iterdir() if file.suffix.lower() in (".yaml", ".yml", ".txt", ".data"))
        if stale := [file.name for file in lists if os.fsencode(dataset.root) in file.read_bytes()]:
            notes.append(f"{stale[0]} names the original by its full path. Point it at the copy before you train.")
    return notes
