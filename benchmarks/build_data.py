"""Builds the data folder of benchmarks/accuracy.py from public repositories, at pinned commits. It needs git.

Each dataset becomes a folder of images NAME/ and their COCO labels NAME.json. One with real errors also gets
NAME-truth.json, which is worked out from a later labelling of the same images. docs/benchmarks.md gives each
dataset's authors and terms. A dataset that is there already is left alone.
"""

import argparse
import random
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from PIL import Image

from boxaudit.experiments.truth_files import write_truth
from boxaudit_core import geometry, images
from boxaudit_core.formats import read_dataset
from boxaudit_core.formats.coco_writer import write_coco
from boxaudit_core.records import Dataset, KnownError, Label, Sample, Truth
from boxaudit_core.runtime.hashing import digest


@dataclass(frozen=True)
class Source:
    """Files of a repository at one commit. `patterns` select them, written as in .gitignore."""

    url: str
    commit: str
    patterns: tuple[str, ...]


TXL_PBC = Source(
    url="https://github.com/lugan113/TXL-PBC_Dataset",
    commit="056d09e45403f4d1321b99cdb2cfcc3eb605edcf",
    patterns=("/TXL_PBC/",),
)
BCCD = Source(
    url="https://github.com/Shenggan/BCCD_Dataset",
    commit="d272fb14cdff6e473fafeeeba32aba5f560e9e43",
    patterns=("/BCCD/",),
)
GROCERIES = Source(
    url="https://github.com/aleksandar-aleksandrov/groceries-object-detection-dataset",
    commit="dd9d3714b3729255fbc2efd3c3515f351bd224f5",
    patterns=("/dataset/annotations/", "/dataset/images/"),
)
GROCERIES_CORRECTED = Source(
    url=GROCERIES.url,
    commit="e210df0c118905b6fe0e74319d73e2b1e88f8d87",
    patterns=("/dataset/annotations/",),
)
HAZY = Source(
    url="https://github.com/YoungYoung619/pedestrian-detection-in-hazy-weather",
    commit="ebcd8626b530c9562d551795a71723eef59bc106",
    patterns=("/dataset1/PICTURES_LABELS_*/",),
)
HAZY_CORRECTED = Source(
    url=HAZY.url,
    commit="0c3a3d6a6003aa0b15ee5cb9871f6a976e306f94",
    patterns=("/dataset/PICTURES_LABELS_*/",),
)
AERIAL = Source(
    url="https://github.com/jekhor/aerial-cars-dataset",
    commit="d2ed927fe2b06e4794e90d6320152b940808ddd9",
    patterns=(
        "/aerial.names",
        # This leaves out the `harlem` frames, which are not under an open licence, and yakubava.jpg.
        "/DJI*",
        "/*MOS*",
        # These photographs, like yakubava.jpg, take over 4 MiB each and are not part of the benchmark.
        *(f"!/DJI_{number:04}.*" for number in (6, 7, 8, 9, 11, 14, 15, 21, 26, 57, 265, 267)),
    ),
)

BLOOD_CLASSES = ("WBC", "RBC", "Platelets")
BLOOD_IMAGES = 600
# The two classes whose labels were corrected and the two that they were taken for. All their images are used.
GROCERIES_WHOLE_CLASSES = ("chocolate", "coffee", "sugar", "tomato_sauce")
GROCERIES_IMAGES_PER_OTHER_CLASS = 50
GROCERIES_MISSPELLINGS = {"jsm": "jam", "spicesw": "spices"}
HAZY_LONGEST_SIDE = 800
# A box of the later labelling that overlaps an earlier box this much is the same object. Blood cells touch
# their neighbours, so they need more overlap than people do.
BCCD_SAME_OBJECT_IOU = 0.3
HAZY_SAME_OBJECT_IOU = 0.1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder to build")
    parser.add_argument("--datasets", nargs="+", choices=BUILDERS, default=list(BUILDERS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as downloads:
        for name in options.datasets:
            if (options.data / f"{name}.json").exists():
                print(f"{name}: there already")
                continue
            (options.data / name).mkdir(parents=True, exist_ok=True)
            dataset, truth = BUILDERS[name](Path(downloads), options.data / name)
            summary = f"{len(dataset.samples):,} images, {sum(len(s.labels) for s in dataset.samples):,} boxes"
            if truth is not None:
                write_truth(truth, options.data / f"{name}-truth.json")
                summary += f", {len(truth.errors):,} known errors"
            # The labels are written last, because they mark the dataset as finished.
            write_coco(dataset, options.data / f"{name}.json")
            print(f"{name}: {summary}", flush=True)


# Each builder saves its images in `folder`, and returns their labels and, if it has real errors, the truth.


def blood(downloads: Path, folder: Path) -> tuple[Dataset, None]:
    """The first images of TXL-PBC's training split, by name."""
    txl_pbc = read_dataset(check_out(TXL_PBC, downloads) / "TXL_PBC", split="train")
    chosen = sorted(txl_pbc.samples, key=lambda sample: sample.name)[:BLOOD_IMAGES]
    samples = [copy_image(sample, folder, Path(sample.name).name) for sample in chosen]
    return numbered_dataset(samples, BLOOD_CLASSES), None


def bccd(downloads: Path, folder: Path) -> tuple[Dataset, Truth]:
    """All of BCCD. Its errors are the boxes that TXL-PBC added when it labelled some of the same files again."""
    original = read_dataset(check_out(BCCD, downloads) / "BCCD")
    dataset = numbered_dataset([copy_image(sample, folder, sample.name) for sample in original.samples], BLOOD_CLASSES)

    txl_pbc = read_dataset(check_out(TXL_PBC, downloads) / "TXL_PBC")
    relabelled = {image_digest(sample): sample for sample in txl_pbc.samples}
    shared = [sample for sample in dataset.samples if image_digest(sample) in relabelled]
    # The truth covers every second shared image, so the others can serve as a held-out set.
    pairs = [(sample, relabelled[image_digest(sample)]) for sample in shared[::2]]
    return dataset, truth_of_added_labels(pairs, BCCD_SAME_OBJECT_IOU)


def groceries(downloads: Path, folder: Path) -> tuple[Dataset, Truth]:
    """The labels from before their author corrected two classes. The errors are coffee packs labelled chocolate."""
    original = read_dataset(check_out(GROCERIES, downloads) / "dataset", format="voc")
    corrected = read_dataset(check_out(GROCERIES_CORRECTED, downloads) / "dataset", format="voc")

    # Each class has a folder of its own. The images get plain numbers, so that no name gives a class away.
    samples_by_class = defaultdict(list)
    for sample in original.samples:
        samples_by_class[Path(sample.name).parent.name].append(sample)
    rng = random.Random(0)
    chosen = []
    for class_name, class_samples in samples_by_class.items():
        if class_name not in GROCERIES_WHOLE_CLASSES:
            class_samples = rng.sample(class_samples, GROCERIES_IMAGES_PER_OTHER_CLASS)
        chosen += sorted(class_samples, key=lambda sample: sample.name)
    samples = [
        save_as_jpeg(without_misspellings(sample), folder, f"{number:04}.jpg", quality=92)
        for number, sample in enumerate(chosen)
    ]
    dataset = numbered_dataset(samples, list(samples_by_class))

    corrected_by_file = {sample.file: sample for sample in corrected.samples}
    errors = []
    for sample in dataset.samples:
        errors += changed_classes(sample, without_misspellings(corrected_by_file[sample.file]))
    # Every sugar pack was labelled tomato_sauce. No label says sugar, so a model cannot learn that class.
    sugar_ids = tuple(error.annotation_id for error in errors if error.true_category == "sugar")
    coffee_errors = tuple(error for error in errors if error.true_category != "sugar")
    return dataset, Truth(coffee_errors, only="wrong_class", ignore=sugar_ids)


def hazy(downloads: Path, folder: Path) -> tuple[Dataset, Truth]:
    """The labels from before their authors added the people that they had missed."""
    original = hazy_samples_by_name(check_out(HAZY, downloads) / "dataset1")
    corrected = hazy_samples_by_name(check_out(HAZY_CORRECTED, downloads) / "dataset")

    pairs = []
    digests = set()
    for name, sample in original.items():
        sample_digest = image_digest(sample)
        # Leave out exact duplicates, and the few images that were replaced along with their labels.
        if sample_digest in digests or sample_digest != image_digest(corrected[name]):
            continue
        digests.add(sample_digest)
        if max(sample.size_wh) > HAZY_LONGEST_SIDE:
            saved = save_as_jpeg(sample, folder, name, quality=88, longest_side=HAZY_LONGEST_SIDE)
        else:
            saved = copy_image(sample, folder, name)
        pairs.append((saved, resized(corrected[name], saved.size_wh)))
    dataset = numbered_dataset([sample for sample, _ in pairs], ["person"])
    return dataset, truth_of_added_labels(pairs, HAZY_SAME_OBJECT_IOU)


def aerial(downloads: Path, folder: Path) -> tuple[Dataset, None]:
    original = read_dataset(check_out(AERIAL, downloads), format="yolo")
    samples = [save_as_jpeg(sample, folder, f"{Path(sample.name).stem}.jpg", quality=80) for sample in original.samples]
    return numbered_dataset(samples, original.classes), None


BUILDERS = {builder.__name__: builder for builder in (blood, bccd, groceries, hazy, aerial)}


def check_out(source: Source, downloads: Path) -> Path:
    """Download the source's files, and nothing else of its repository. Returns the folder that holds them."""
    folder = downloads / source.commit
    if folder.exists():
        return folder
    folder.mkdir()
    for arguments in (
        ["init", "--quiet"],
        ["remote", "add", "origin", source.url],
        ["sparse-checkout", "set", "--no-cone", *source.patterns],
        ["fetch", "--quiet", "--depth=1", "--filter=blob:none", "origin", source.commit],
        ["checkout", "--quiet", source.commit],
    ):
        if subprocess.run(["git", *arguments], cwd=folder).returncode:
            sys.exit(f"Could not get {source.url} at {source.commit}: git {arguments[0]} failed.")
    return folder


def hazy_samples_by_name(folder: Path) -> dict[str, Sample]:
    """The samples that have an image, by a name such as test_01.jpg. The two splits number their images alike."""
    samples = {}
    for sample in read_dataset(folder, format="voc").samples:
        if sample.path is not None:
            split = "test" if "TEST" in sample.name else "train"
            samples[f"{split}_{sample.path.stem}.jpg"] = sample
    return samples


def without_misspellings(sample: Sample) -> Sample:
    labels = [
        replace(label, category=GROCERIES_MISSPELLINGS.get(label.category, label.category)) for label in sample.labels
    ]
    return replace(sample, labels=tuple(labels))


def image_digest(sample: Sample) -> str:
    return digest(sample.path.read_bytes())


def copy_image(sample: Sample, folder: Path, name: str) -> Sample:
    file = folder / name
    file.parent.mkdir(exist_ok=True)
    shutil.copyfile(sample.path, file)
    return replace(sample, name=name, path=file)


def save_as_jpeg(sample: Sample, folder: Path, name: str, quality: int, longest_side: int | None = None) -> Sample:
    image = images.decode(sample.path)
    if longest_side is not None:
        zoom = longest_side / max(image.size)
        image = image.resize((round(zoom * image.width), round(zoom * image.height)), Image.Resampling.LANCZOS)
    image.save(folder / name, quality=quality)
    return replace(resized(sample, image.size), name=name, path=folder / name)


def resized(sample: Sample, size_wh: geometry.Size) -> Sample:
    """The sample with its boxes scaled to an image of that size, which has the same aspect ratio."""
    zoom = max(size_wh) / max(sample.size_wh)
    labels = [replace(label, xyxy=geometry.scaled(label.xyxy, (zoom, zoom))) for label in sample.labels]
    return replace(sample, size_wh=size_wh, labels=tuple(labels))


def usable_labels(sample: Sample) -> list[Label]:
    """The labels clipped to the image, less those that are then left with no area."""
    boxes = geometry.clip(geometry.stack(label.xyxy for label in sample.labels), sample.size_wh)
    return [
        Label(label.id, label.category, geometry.rounded(box))
        for label, box in zip(sample.labels, boxes, strict=True)
        if geometry.sizes(box).min() > 0
    ]


def numbered_dataset(samples: Sequence[Sample], classes: Sequence[str]) -> Dataset:
    """A dataset of the samples' usable labels, with ids from 1."""
    label_ids = count(1)
    numbered = []
    for sample in samples:
        labels = tuple(replace(label, id=next(label_ids)) for label in usable_labels(sample))
        numbered.append(replace(sample, labels=labels))
    return Dataset(format="coco", classes=tuple(classes), samples=tuple(numbered), findings=(), counts={})


def truth_of_added_labels(pairs: Sequence[tuple[Sample, Sample]], min_iou: float) -> Truth:
    """Each pair is an earlier and a later labelling of one image. A later box with no earlier match was missing."""
    errors = []
    for earlier, later in pairs:
        later_labels = usable_labels(later)
        later_boxes = geometry.stack(label.xyxy for label in later_labels)
        earlier_boxes = geometry.stack(label.xyxy for label in usable_labels(earlier))
        matches = geometry.greedy_match(geometry.iou(later_boxes, earlier_boxes), min_iou)
        errors += [
            KnownError("missing", earlier.name, label.xyxy, true_xyxy=label.xyxy, true_category=label.category)
            for label, match in zip(later_labels, matches, strict=True)
            if match < 0
        ]
    return Truth(tuple(errors), images=tuple(earlier.name for earlier, _ in pairs))


def changed_classes(earlier: Sample, later: Sample) -> list[KnownError]:
    """The labels to which a later labelling gives the same box and another class."""
    later_category_by_box = {label.xyxy: label.category for label in later.labels}
    errors = []
    for label in earlier.labels:
        true_category = later_category_by_box.get(label.xyxy, label.category)
        if true_category != label.category:
            error = KnownError(
                type="wrong_class",
                image=earlier.name,
                xyxy=label.xyxy,
                annotation_id=label.id,
                true_xyxy=label.xyxy,
                true_category=true_category,
            )
            errors.append(error)
    return errors


if __name__ == "__main__":
    main()
