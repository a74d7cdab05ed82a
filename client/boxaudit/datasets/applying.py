"""`apply`: a copy of the audited dataset with the accepted fixes in it."""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from boxaudit.datasets.reading import audited_dataset
from boxaudit.reports.report import BOX_COLUMNS, box_cells, read_report
from boxaudit.reports.spreadsheet import write_csv
from boxaudit_core.corrections import decisions, fixes
from boxaudit_core.corrections.fixes import Change
from boxaudit_core.errors import BoxauditError, DatasetError
from boxaudit_core.formats import FORMATS
from boxaudit_core.formats.edits import Edit
from boxaudit_core.formats.files import files_below, normal
from boxaudit_core.images import SUFFIXES
from boxaudit_core.records import Dataset, Label
from boxaudit_core.runtime.storage import new_folder

CHANGES = "boxaudit-changes.csv"
# The kinds of file in which a YOLO dataset may name its own folder.
_YOLO_CONFIG_SUFFIXES = (".yaml", ".yml", ".txt", ".data")


@dataclass(frozen=True)
class Applied:
    """What `apply` changed, or would change in a dry run."""

    # These include the changes that were held back.
    changes: tuple[Change, ...]
    # How many label files differ from the original.
    files: int
    # What the user should know before training on the copy.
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
    """Copy an audited dataset to a new folder, with the fixes that were accepted in review.

    The copy is in the dataset's own format, and only the bytes of changed records differ.

    Args:
        audit: The folder that the audit was written to.
        out: A new or empty folder, outside the dataset, for the copy. Needed unless `dry_run` is set.
        above: Also apply the proposals that nobody reviewed whose probability is at least this.
        repair: Also clip boxes that reach outside their image, and remove duplicate labels.
        drop_masks: Move a box even if it has a mask, polygon or rotation, which is then removed.
        labels_only: Do not copy the images.
        dry_run: Write nothing, and only return what would change.
        dataset: Where the dataset is, if it has moved since the audit.
        images: Where its images are, if they have moved since the audit.

    Returns:
        The changes, the number of label files that they touch, and notes on the copy.

    Raises:
        BoxauditError: If `audit` holds no audit, or `out` or `above` cannot be used.
        DatasetError: If the labels have changed since the audit, or a label file cannot be patched.
    """
    if out is None and not dry_run:
        raise BoxauditError("Name a new folder for the fixed copy with --out, or use --dry-run.")
    report = read_report(audit)
    if above is not None and not (0 < above <= 1 and report.method == "calibrated"):
        raise BoxauditError(
            f"--above takes a probability above 0, and a report whose scores are probabilities. Got {above}, "
            f"and a report by the method {report.method}."
        )
    audit_folder = Path(audit).resolve()
    dataset_files, original = audited_dataset(audit_folder, dataset, images)
    dataset_path = Path(dataset_files.dataset)
    if out is not None:
        require_outside_dataset(out, dataset_path)

    fix_requests = fixes.fix_requests(report.proposals, decisions.read_decisions(audit_folder / decisions.FILE), above)
    changes = fixes.changes(original, fix_requests, repair, drop_masks)
    patched_files = _patch_files(original, changes)
    if out is not None and not dry_run:
        files = _files_to_copy(original, dataset_path, audit_folder, labels_only)
        with new_folder(Path(out)) as draft:
            _write_copy(draft, original.root, files, patched_files)
            _write_changes(draft / CHANGES, changes, original)

    notes = []
    if not fix_requests and not repair:
        notes.append("No fix has been accepted yet. Use `boxaudit review`, or --above or --repair.")
    notes += _notes_on_shapes(original, changes)
    if original.format == "yolo":
        notes += _notes_on_absolute_paths(original, dataset_path)
    return Applied(changes=tuple(changes), files=len(patched_files), notes=tuple(notes))


def require_outside_dataset(out: str | Path, dataset: str | Path) -> None:
    if Path(out).resolve().is_relative_to(Path(dataset).resolve()):
        raise BoxauditError(f"{out} is inside the dataset, which would then hold every label twice. Choose another.")


def _patch_files(dataset: Dataset, changes: Sequence[Change]) -> dict[Path, bytes]:
    """The new content of each label file that changes."""
    samples = {sample.name: sample for sample in dataset.samples}
    edits_by_file = defaultdict(list)
    for change in changes:
        if not change.held:
            sample = samples[change.image]
            file = normal(dataset.root / (sample.file or ""))
            edits_by_file[file].append(Edit(sample, old=change.before, new=change.after))

    patched_files = {}
    for file, edits in edits_by_file.items():
        # A background image in YOLO may have no label file yet.
        data = file.read_bytes() if file.exists() else b""
        try:
            patched_files[file] = FORMATS[dataset.format].patch(data, edits, dataset)
        except ValueError as error:
            raise DatasetError(f"{file} cannot be patched: {error}. Nothing was written.") from error
    return patched_files


def _files_to_copy(dataset: Dataset, dataset_path: Path, audit_folder: Path, labels_only: bool) -> list[Path]:
    """The dataset's folder. A label file that was named alone comes with its images, if they are near it."""
    if dataset_path.is_dir():
        named_files = files_below(dataset_path)
    elif dataset.format == "yolo":
        # A YOLO config stands for its folder.
        named_files = files_below(dataset_path.parent)
    else:
        named_files = [dataset_path]
    named_files = [normal(file) for file in named_files]
    label_files = [normal(dataset.root / sample.file) for sample in dataset.samples if sample.file]
    top_folder = Path(os.path.commonpath([dataset.root, *named_files, *label_files]))
    images = [normal(sample.path) for sample in dataset.samples if sample.path]
    nearby_images = [image for image in images if image.is_relative_to(top_folder)]

    # An audit folder inside the dataset is no part of it.
    if not dataset_path.is_relative_to(audit_folder):
        audit_files = {normal(file) for file in files_below(audit_folder)}
        named_files = [file for file in named_files if file not in audit_files]
    files = [file for file in dict.fromkeys([*named_files, *label_files, *nearby_images]) if file.exists()]
    if labels_only:
        files = [file for file in files if file.suffix.lower() not in SUFFIXES]
    return files


def _write_copy(out: Path, dataset_root: Path, files: Sequence[Path], patched_files: dict[Path, bytes]) -> None:
    top_folder = Path(os.path.commonpath([dataset_root, *files, *patched_files]))
    for file in dict.fromkeys([*files, *patched_files]):
        target = out / file.relative_to(top_folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        if file in patched_files:
            target.write_bytes(patched_files[file])
        else:
            shutil.copyfile(file, target)


def _write_changes(file: Path, changes: Sequence[Change], dataset: Dataset) -> None:
    """The list names no reviewer and no path outside the dataset, so that it can be published."""
    label_files = {sample.name: sample.file for sample in dataset.samples}

    def label_cells(label: Label | None) -> tuple[object, ...]:
        if label is None:
            return None, *box_cells(None)
        return label.category, *box_cells(label.xyxy)

    def row(change: Change) -> tuple[object, ...]:
        return (
            "held back" if change.held else change.action,
            change.image,
            label_files[change.image],
            change.before.place if change.before else None,
            change.before.id if change.before else None,
            *label_cells(change.before),
            *label_cells(change.after),
            change.why,
            change.held,
        )

    old_columns = [f"old_{column}" for column in ("category", *BOX_COLUMNS)]
    new_columns = [f"new_{column}" for column in ("category", *BOX_COLUMNS)]
    header = ["action", "image", "file", "place", "annotation_id", *old_columns, *new_columns, "why", "note"]
    write_csv(file, header, map(row, changes))


def _notes_on_shapes(dataset: Dataset, changes: Sequence[Change]) -> Iterator[str]:
    applied = [change for change in changes if not change.held]
    lost_shapes = sum(1 for change in applied if change.moves and change.before and change.before.shaped)
    if lost_shapes:
        yield f"{lost_shapes:,} moved boxes lost their mask, polygon or rotation."
    added = sum(1 for change in applied if change.before is None)
    if added and any(label.shaped for sample in dataset.samples for label in sample.labels):
        yield f"The {added:,} added labels are plain boxes, where others have a mask, polygon or rotation."


def _notes_on_absolute_paths(dataset: Dataset, dataset_path: Path) -> Iterator[str]:
    """A copied YOLO config that names the original folder would train on the labels from before the fixes."""
    folder = dataset_path if dataset_path.is_dir() else dataset_path.parent
    for file in folder.iterdir():
        if file.suffix.lower() in _YOLO_CONFIG_SUFFIXES and os.fsencode(dataset.root) in file.read_bytes():
            yield f"{file.name} names the original by its full path. Point it at the copy before you train."
            return
