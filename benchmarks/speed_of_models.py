"""The parts of speed.py that run a detector on real images.

Their times are compared with a baseline, B: the time that MMDetection takes to predict on one image with the
paper's model. Torch is imported only inside the parts that use it, so that it adds nothing to the others.
"""

import io
import json
import shutil
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image

import boxaudit
from boxaudit_core.formats import read_dataset
from boxaudit_core.formats.coco_writer import write_coco
from boxaudit_core.protocol import QuerySchema
from boxaudit_core.records import Dataset, Query, Sample, Thresholds
from synthetic import repeated
from timing import Row, listening, median_seconds, run_command, seconds

PAPER_SIZE_WH = (1000, 600)
# How many images each latency is measured on.
NEW_IMAGES = 24

_padding_lengths = count(1)


def baseline(options: Namespace) -> Iterator[Row]:
    import torch

    from boxaudit_engine.detectors.mmdetection import blueprint
    from boxaudit_engine.detectors.mmdetection.detector import MMDetectionDetector
    from boxaudit_engine.inspector import Inspector
    from boxaudit_engine.model import fitting

    config = blueprint.read_config(Path(__file__).with_name("configs") / "paper_cascade.py")
    # Reading a config is what makes MMDetection importable.
    from mmdet.structures import DetDataSample

    torch.manual_seed(0)
    network = blueprint.build(config, None)
    sample = read_dataset(options.labels, options.images).samples[0]
    image = Image.open(sample.path).convert("RGB").resize(PAPER_SIZE_WH)
    size_hw = PAPER_SIZE_WH[::-1]
    shapes = {"img_shape": size_hw, "ori_shape": size_hw, "scale_factor": (1.0, 1.0)}

    @torch.no_grad()
    def predict(_: object = None) -> None:
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()
        network.test_step({"inputs": [pixels], "data_samples": [DetDataSample(metainfo=shapes)]})

    predict()  # a warm-up
    baseline_seconds = median_seconds(predict, range(3))
    (options.work / "B").write_text(str(baseline_seconds))
    yield Row("**B**: MMDetection's `predict`, Cascade R-CNN with Swin-T, 1000 x 600", f"{baseline_seconds:.2f} s")

    config["classes"] = blueprint.class_names(network)
    inspector = Inspector(fitting.adopt(MMDetectionDetector(config, network, None, {}, None), None))
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG")
    labels = tuple(replace(label, category="cat") for label in sample.labels[:8])
    thresholds = Thresholds(max_proposals=100)
    warm_up, *queries = (
        Query(_as_new_image(jpeg.getvalue()), labels, method="loss", thresholds=thresholds) for _ in range(4)
    )
    inspector.inspect(warm_up)
    elapsed = median_seconds(inspector.inspect, queries)
    yield _against_baseline("That model through `--method loss`, 100 RoIs", elapsed, options)


def audits(options: Namespace) -> Iterator[Row]:
    labels = shutil.copyfile(options.labels, options.work / "labels.json")
    arguments = ["audit", labels, "--images", options.images, "--out", options.work / "audit"]
    first = run_command(*arguments)
    shutil.copyfile(options.work / "audit/report.json", options.work / "first-report.json")
    coco = json.loads(labels.read_bytes())
    images = len(coco["images"])
    speed_up = images * _baseline_seconds(options) / first.seconds
    yield Row(f"`audit` of {images} images, nothing cached", f"{first.seconds:.0f} s", f"{images} B/{speed_up:.1f}")
    yield Row("Its peak memory", f"{first.peak_gigabytes:.2f} GB")

    for annotation in coco["annotations"][::100]:
        annotation["bbox"][0] += 3
    labels.write_text(json.dumps(coco))
    second = run_command(*arguments)
    ratio = f"{first.seconds / second.seconds:.0f} times as fast"
    yield Row("A second `audit`, 1 % of the labels changed", f"{second.seconds:.1f} s", ratio)


def inspections(options: Namespace) -> Iterator[Row]:
    from boxaudit_engine.inspector import Inspector

    model = options.work / "audit/model"
    dataset = read_dataset(options.labels, options.images)
    step = len(dataset.samples) // NEW_IMAGES
    dataset = replace(dataset, samples=dataset.samples[::step][:NEW_IMAGES])

    yield from _latencies("Python", Inspector.load(model).inspect, dataset.samples, options)
    in_process = _audit_seconds_per_image(dataset, options.work / "local", model=model)
    with listening("serve", "--model", model) as url, boxaudit.Client(url) as client:

        def inspect_over_rest(query: Query) -> None:
            annotations = QuerySchema().dump(replace(query, image=b""))["annotations"]
            client.inspect(query.image, annotations, name=query.name)

        yield from _latencies("REST", inspect_over_rest, dataset.samples, options)
        remote = _audit_seconds_per_image(dataset, options.work / "remote", url=url)
    yield Row(
        "`audit --url`, each image", f"{1000 * remote:.0f} ms", f"{in_process / remote:.0%} of the in-process rate"
    )


def memory(options: Namespace) -> Iterator[Row]:
    """All but one image in a hundred are exact copies, whose features are cached."""
    dataset = repeated(read_dataset(options.labels, options.images), 10)
    folder = options.work / "tenfold"
    for number, sample in enumerate(dataset.samples):
        data = sample.path.read_bytes()
        if number % 100 == 0:
            data += b"new"
        _write_image(folder / sample.name, data)
    write_coco(dataset, folder / "labels.json")
    usage = run_command("audit", folder, "--out", options.work / "tenfold-audit")
    yield Row("Peak memory of `audit` on ten copies of those images", f"{usage.peak_gigabytes:.2f} GB")


def _latencies(
    interface: str, inspect: Callable[[Query], object], samples: Sequence[Sample], options: Namespace
) -> Iterator[Row]:
    new_image_seconds = []
    edit_seconds = []
    for sample in samples:
        query = Query(_as_new_image(sample.path.read_bytes()), sample.labels, sample.name)
        new_image_seconds.append(seconds(inspect, query))
        edit_seconds.append(seconds(inspect, replace(query, labels=query.labels[1:])))
    p50, p95 = np.quantile(new_image_seconds, [0.5, 0.95])
    yield _against_baseline(f"A new image, {interface}, p50", p50, options)
    yield Row("Its p95", f"{1000 * p95:,.0f} ms", f"{p95 / p50:.2f} times p50")
    yield _against_baseline(f"The same image with edited labels, {interface}", np.median(edit_seconds), options)


def _audit_seconds_per_image(dataset: Dataset, work: Path, **backend: object) -> float:
    """From the difference between audits of three copies of the images and of one, which leaves out start-up."""
    seconds_by_copies = {}
    for copies in (1, 3):
        folder = work / str(copies)
        copied = repeated(dataset, copies)
        for sample in copied.samples:
            _write_image(folder / sample.name, _as_new_image(sample.path.read_bytes()))
        write_coco(copied, folder / "labels.json")
        seconds_by_copies[copies] = seconds(boxaudit.audit, folder, out=folder / "out", **backend)
    return (seconds_by_copies[3] - seconds_by_copies[1]) / (2 * len(dataset.samples))


def _as_new_image(jpeg: bytes) -> bytes:
    """Bytes after a JPEG's end change its hash and nothing else, so no cache knows the image."""
    return jpeg + bytes(next(_padding_lengths))


def _write_image(file: Path, data: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(data)


def _baseline_seconds(options: Namespace) -> float:
    return float((options.work / "B").read_text())


def _against_baseline(work: str, elapsed: float, options: Namespace) -> Row:
    return Row(work, f"{1000 * elapsed:,.0f} ms", f"B/{_baseline_seconds(options) / elapsed:.1f}")
