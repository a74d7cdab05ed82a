"""Finds the part of a dataset that is the batch to check, and the faults in how it was delivered."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from boxaudit.auditing.label_content import LabelContent, label_content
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

# The finding about a reordered class list quotes this many pairs of classes.
_MAX_EXAMPLES = 5


@dataclass(frozen=True)
class Batch:
    dataset: Dataset
    # Remarks for the user, which do not affect the verdict.
    notes: tuple[str, ...] = ()


def whole_batch(files: DatasetFiles, dataset: Dataset) -> Batch:
    """Take the whole dataset as the batch.

    An image with no labels is a fault only if it lies among labelled images, and the user named all the labels.
    Elsewhere it may be there for another reason, and beside one split's label file it may belong to another split.
    """
    unlabelled = []
    if _covers_a_folder(files, dataset):
        image_folders = {sample.path.parent for sample in dataset.samples if sample.path}
        unlabelled = [image for image in dataset.unlabelled if image.parent in image_folders]
    findings = (*dataset.findings, *_unlabelled_findings(unlabelled, dataset))
    return Batch(replace(dataset, findings=findings))


def changed_batch(files: DatasetFiles, current: Dataset, history: History) -> Batch:
    """Take the images that were added or replaced, or whose labels differ in more than their order and ids."""
    label_files = {normal(current.root / sample.file) for sample in current.samples if sample.file}
    _require_visible_to_git(label_files, history)
    earlier = history.read_earlier(replace(files, format=current.format))
    if earlier is None:
        earlier = replace(current, samples=(), findings=(), unlabelled=(), class_ids=None)
    earlier_samples = {sample.name: sample for sample in earlier.samples}

    samples = [sample for sample in current.samples if _has_changed(sample, earlier_samples.get(sample.name), history)]
    findings = _batch_findings(samples, current, earlier)
    findings += _unlabelled_findings(_newly_unlabelled(files, current, earlier), current)
    findings += _reordered_class_findings(current, earlier, earlier_samples)
    removed_images = earlier_samples.keys() - {sample.name for sample in current.samples}
    if not samples and not findings and not removed_images:
        _require_no_overlooked_labels(files, current, history, label_files)

    notes = []
    if removed_images:
        notes.append(f"The dataset has lost {counted(len(removed_images), 'image')}.")
    if any(sample.path and normal(sample.path) not in history.visible for sample in current.samples):
        notes.append("git does not see all of the images, so one that was replaced under its old name goes unnoticed.")
    return Batch(replace(current, samples=tuple(samples), findings=tuple(findings), counts={}), tuple(notes))


def leakage_findings(batch: Dataset, whole: Dataset, group_by: str | None) -> Iterator[Finding]:
    """Yield a finding for each group of near-duplicates that spans splits and has an image of the batch."""
    label_file_of = {sample.name: sample.file for sample in batch.samples}
    for leak in Duplicates(whole, group_by).leaks():
        in_batch = [name for names in leak.splits.values() for name in names if name in label_file_of]
        if in_batch:
            splits = " and ".join(leak.splits)
            pair = " and ".join(leak.pair)
            message = f"Near-duplicates lie in {splits}, such as {pair}: {leak.why}."
            yield rules.finding("leakage", message, in_batch[0], label_file_of[in_batch[0]])


def _covers_a_folder(files: DatasetFiles, dataset: Dataset) -> bool:
    """Whether the user named a folder or a YOLO dataset, and not a single label file."""
    return Path(files.dataset).is_dir() or dataset.format == "yolo"


def _has_changed(sample: Sample, earlier: Sample | None, history: History) -> bool:
    if earlier is None or not _same_labels(earlier, sample):
        return True
    if sample.path is None or earlier.path is None:
        # It has changed if the image has appeared or disappeared.
        return sample.path != earlier.path
    return history.touched(normal(sample.path))


def _same_labels(first: Sample, second: Sample) -> bool:
    first_contents = [label_content(label) for label in first.labels]
    second_contents = [label_content(label) for label in second.labels]
    # Most images are untouched, and the exact comparison is much the quicker.
    return first_contents == second_contents or _normalised(first_contents) == _normalised(second_contents)


def _normalised(contents: Iterable[LabelContent]) -> list[str]:
    """Round the boxes, and sort. As text, contents can be sorted and compared even if they hold None or NaN."""
    return sorted(ascii((geometry.rounded(xyxy), rest)) for xyxy, *rest in contents)


def _batch_findings(samples: Iterable[Sample], current: Dataset, earlier: Dataset) -> list[Finding]:
    """The reader's findings that are about one of these images, or that are new."""
    names = {sample.name for sample in samples}
    new_keys = Counter(map(_finding_key, current.findings)) - Counter(map(_finding_key, earlier.findings))
    return [finding for finding in current.findings if finding.image in names or _finding_key(finding) in new_keys]


def _finding_key(finding: Finding) -> tuple[object, ...]:
    """Identify a finding without its place in a file, such as [12], which moves with every edit above it."""
    return finding.code, finding.image, finding.file, re.sub(r"\[\d+]", "", finding.message)


def _newly_unlabelled(files: DatasetFiles, current: Dataset, earlier: Dataset) -> list[Path]:
    """The images that have no labels now, and were not in that state before.

    If the user named one split's label file, images that the label files beside it list are left out.
    """
    already_unlabelled = set(earlier.unlabelled)
    images = [image for image in current.unlabelled if image not in already_unlabelled]
    label_file = Path(files.dataset)
    if not images or label_file.suffix.lower() not in (".json", ".xml"):
        return images
    siblings = [file for file in label_file.parent.glob(f"*{label_file.suffix}") if file != label_file]
    text = b"".join(file.read_bytes() for file in siblings)
    # Splitting at quotes and slashes yields the file names, with no need to parse the format.
    listed_names = set(re.split(rb'["/\\]', text))
    return [image for image in images if os.fsencode(image.name) not in listed_names]


def _unlabelled_findings(images: Iterable[Path], dataset: Dataset) -> Iterator[Finding]:
    is_yolo = dataset.format == "yolo"
    advice = "If it shows no object, give it an empty label file." if is_yolo else "No label file lists it."
    name_of = {sample.path: sample.name for sample in dataset.samples}
    for image in images:
        # In YOLO, every image of the dataset is a sample, with or without a label file.
        if is_mask(image) or (is_yolo and image not in name_of):
            continue
        file = Path(os.path.relpath(image, dataset.root)).as_posix()
        yield rules.finding("no_label_file", f"The image came with no labels. {advice}", name_of.get(image, file), file)


def _reordered_class_findings(
    current: Dataset, earlier: Dataset, earlier_samples: Mapping[str, Sample]
) -> Iterator[Finding]:
    """Yield a finding if class ids now stand for other classes, and the labels were not renumbered to match."""
    reassigned = _reassigned_classes(earlier.class_ids or {}, current.class_ids or {})
    if not reassigned:
        return
    changes: Counter[tuple[str, str]] = Counter()
    for sample in current.samples:
        if sample.name not in earlier_samples:
            continue
        earlier_class_of = {label.xyxy: label.category for label in earlier_samples[sample.name].labels}
        for label in sample.labels:
            change = (earlier_class_of.get(label.xyxy, ""), label.category)
            if change in reassigned:
                changes[change] += 1
    if changes:
        examples = [f"{count:,} {old} into {new}" for (old, new), count in changes.most_common(_MAX_EXAMPLES)]
        message = f"The class list was reordered and the labels were not: it turns {', '.join(examples)}."
        yield rules.finding("classes_reordered", message)


def _reassigned_classes(earlier_names: Mapping[str, str], current_names: Mapping[str, str]) -> set[tuple[str, str]]:
    """The old and the new name of each class id that now stands for another class."""
    pairs = set()
    for class_id, old in earlier_names.items():
        new = current_names.get(class_id, old)
        # If the old name is gone and the new one was not there before, the class was only renamed.
        if new != old and (old in current_names.values() or new in earlier_names.values()):
            pairs.add((old, new))
    return pairs


def _require_visible_to_git(label_files: set[Path], history: History) -> None:
    unlisted = label_files - history.visible
    invisible = [file for file in unlisted if file.exists() and file.resolve() not in history.visible]
    if invisible:
        raise BoxauditError(f"git does not see {min(invisible)}, so --since cannot tell what has changed in it.")


def _require_no_overlooked_labels(
    files: DatasetFiles, dataset: Dataset, history: History, label_files: set[Path]
) -> None:
    """Raise if a label file has changed but was not read, such as one in a new folder that data.yaml lacks."""
    if files.split is not None or not _covers_a_folder(files, dataset):
        return
    path = Path(files.dataset)
    folder = path if path.is_dir() else path.parent
    suffixes = {file.suffix for file in label_files}
    for file in sorted((history.added | history.changed) - label_files):
        could_hold_labels = file.suffix in suffixes and file.is_relative_to(folder) and file.exists()
        if could_hold_labels and format_of(file) == dataset.format:
            raise BoxauditError(f"Nothing was checked, though {file} has changed: it is no part of the dataset.")
