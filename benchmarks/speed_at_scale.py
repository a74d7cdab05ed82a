"""The parts of speed.py that run on large synthetic datasets, with no neural network."""

import contextlib
import json
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import httpx
import numpy as np
from PIL import Image

import boxaudit
from boxaudit.datasets.reading import DatasetFiles
from boxaudit.experiments.truth_files import read_truth, write_truth
from boxaudit.reports.report import write_report
from boxaudit_core import geometry, rules
from boxaudit_core.formats import read_dataset
from boxaudit_core.formats.coco_writer import write_coco
from boxaudit_core.records import Report, Truth
from synthetic import CLASSES, LABELS_PER_IMAGE, SIZE_WH, labels_and_results, repeated
from timing import Row, listening, median_seconds, run_command, seconds

IMAGES = 5000
# cleanlab is timed on this many of the images, and its time is scaled up.
CLEANLAB_IMAGES = 500
GROWTH_FACTOR = 10


def predictions(options: Namespace) -> Iterator[Row]:
    folder = options.work / str(IMAGES)
    labels_and_results(folder, IMAGES)
    run_command("corrupt", folder / "labels.json", "--out", folder)
    ours = run_command(
        "audit", folder / "noisy.json", "--predictions", folder / "results.json", "--out", folder / "out"
    )
    theirs = _cleanlab_seconds(folder) * IMAGES / CLEANLAB_IMAGES
    yield Row(
        f"`audit --predictions`, {IMAGES:,} images, {len(CLASSES)} classes",
        f"{ours.seconds:.1f} s",
        f"{theirs / ours.seconds:.1f} times cleanlab's scores ({theirs:.0f} s)",
    )


def reading(options: Namespace) -> Iterator[Row]:
    from pycocotools.coco import COCO

    folder = options.work / "million"
    labels_and_results(folder, images=1_000_000 // LABELS_PER_IMAGE + 1, with_results=False)

    def read_and_check() -> None:
        rules.all_findings(read_dataset(folder / "labels.json"))

    with contextlib.redirect_stdout(None):
        theirs = min(seconds(COCO, folder / "labels.json") for _ in range(2))
    ours = min(seconds(read_and_check) for _ in range(2))
    ratio = f"{ours / theirs:.2f} of pycocotools' time ({theirs:.1f} s)"
    yield Row("Reading and rule-checking 1 million COCO boxes", f"{ours:.1f} s", ratio)

    help_seconds = median_seconds(run_command, ["--help"] * 5)
    yield Row("`boxaudit --help`", f"{help_seconds:.2f} s")


def growth(options: Namespace) -> Iterator[Row]:
    """Everything else that a user waits for, on the dataset of `predictions` and on ten copies of it."""
    source = options.work / str(IMAGES)
    small = _time_commands(source, 1, options.work / "times-1")
    large = _time_commands(source, GROWTH_FACTOR, options.work / f"times-{GROWTH_FACTOR}")
    for work in small:
        yield Row(
            f"{work}, {IMAGES:,} and {GROWTH_FACTOR * IMAGES:,} images",
            f"{small[work]:.1f} s, {large[work]:.1f} s",
            f"{large[work] / small[work]:.1f} times",
        )


def _cleanlab_seconds(folder: Path) -> float:
    """The time of its three score functions on the first images."""
    from cleanlab.object_detection import rank

    rows_by_image_and_class = defaultdict(list)
    for result in json.loads((folder / "results.json").read_bytes()):
        row = [*geometry.from_xywh(result["bbox"]), result["score"]]
        rows_by_image_and_class[result["image_id"], result["category_id"]].append(row)

    labels = []
    predictions = []
    for image_id, sample in enumerate(read_dataset(folder / "noisy.json").samples[:CLEANLAB_IMAGES]):
        classes = np.array([CLASSES.index(label.category) for label in sample.labels], dtype=int)
        labels.append({"bboxes": geometry.stack(label.xyxy for label in sample.labels), "labels": classes})
        rows_by_class = [rows_by_image_and_class[image_id, class_id] for class_id in range(len(CLASSES))]
        predictions.append([np.reshape(rows, (-1, 5)) for rows in rows_by_class])

    functions = (rank.compute_overlooked_box_scores, rank.compute_badloc_box_scores, rank.compute_swap_box_scores)
    return sum(seconds(function, labels=labels, predictions=predictions) for function in functions)


def _time_commands(source: Path, copies: int, folder: Path) -> dict[str, float]:
    """The seconds of each piece of work, on that many copies of the dataset, truth and audit in `source`."""
    data = folder / "data"
    audit = folder / "out"
    truth = folder / "truth.json"
    _write_dataset_with_images(source / "noisy.json", copies, data)
    write_truth(_repeated_truth(read_truth(source), copies), truth)
    source_report = boxaudit.read_report(source / "out")
    report = _repeated_report(source_report, copies)
    dataset = read_dataset(data)
    audit.mkdir()
    DatasetFiles(data).write_note(audit, dataset)

    def start_review() -> None:
        with listening("review", audit, "--no-browser") as url:
            httpx.get(f"{url}overview").raise_for_status()

    timings = {
        f"Writing a report of {len(source_report.proposals):,} proposals": seconds(
            write_report, report, dataset, audit
        ),
        "Reading it": seconds(boxaudit.read_report, audit),
        "Starting `review`": seconds(start_review),
    }
    commands = {
        "`describe`": ["describe", data],
        "`check`": ["check", data, "--ignore", "duplicate_label"],
        "`split`": ["split", data],
        "`agree`": ["agree", data, data],
        "`corrupt`": ["corrupt", data, "--out", folder / "noisy"],
        "`evaluate`": ["evaluate", audit, "--truth", truth, "--out", folder],
        "`apply --above 0.5`": ["apply", audit, "--above", 0.5, "--labels-only", "--out", folder / "fixed"],
    }
    for work, arguments in commands.items():
        timings[work] = run_command(*arguments).seconds
    return timings


def _write_dataset_with_images(labels: Path, copies: int, folder: Path) -> None:
    """The images are blurred noise, so that no two are near-duplicates."""
    rng = np.random.default_rng(0)
    dataset = repeated(read_dataset(labels), copies)
    for sample in dataset.samples:
        file = folder / sample.name
        file.parent.mkdir(parents=True, exist_ok=True)
        noise = rng.integers(256, size=(24, 32), dtype=np.uint8)
        Image.fromarray(noise).resize(SIZE_WH).save(file)
    write_coco(dataset, folder / "labels.json")


def _repeated_truth(truth: Truth, copies: int) -> Truth:
    errors = [replace(error, image=f"{copy}/{error.image}") for copy in range(copies) for error in truth.errors]
    return Truth(tuple(errors))


def _repeated_report(report: Report, copies: int) -> Report:
    """The copies of each proposal are next to each other, which keeps the report sorted by score."""
    proposals = []
    for proposal in report.proposals:
        proposals += [replace(proposal, image=f"{copy}/{proposal.image}") for copy in range(copies)]
    return replace(report, proposals=tuple(proposals))
