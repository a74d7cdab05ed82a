"""Prints the speed table of docs/benchmarks.md. Run it on an idle machine, with an empty work folder.

Each part runs in a process of its own, and keeps its rows in the work folder.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import count
from pathlib import Path

import httpx
import numpy as np
from PIL import Image

import boxaudit
from boxaudit_core import rules
from boxaudit_core.formats import read_dataset
from boxaudit_core.protocol import QuerySchema
from boxaudit_core.records import Query, Thresholds
from synthetic import labels_and_results
from timing import command, listening, median_seconds, seconds

# What was timed, the figure, what it is compared with, and the target.
Row = tuple[str, str, str, str]
NEW_IMAGES, CLEANLAB_IMAGES = 24, 500


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path, help="a COCO file")
    parser.add_argument("images", type=Path)
    parser.add_argument("--work", type=Path, default=Path("build/speed"))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="later ones need earlier ones")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    os.environ["BOXAUDIT_CACHE"] = str(options.work / "cache")
    print("| Work | Measured | Ratio | Target |\n|---|---|---|---|")
    for part in options.parts:
        if not (kept := options.work / f"{part}.md").exists():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                kept.write_text(pool.submit(_table, part, options).result())
        print(kept.read_text(), end="", flush=True)


def _table(part: str, options: argparse.Namespace) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in PARTS[part](options))


def _against_b(work: str, taken: float, target: str, options: argparse.Namespace) -> Row:
    return work, f"{1000 * taken:,.0f} ms", f"B/{float((options.work / 'B').read_text()) / taken:.1f}", target


def baseline(options: argparse.Namespace) -> Iterator[Row]:
    import torch

    from boxaudit_engine.detectors.mmdetection import blueprint
    from boxaudit_engine.detectors.mmdetection.detector import MMDetectionDetector
    from boxaudit_engine.inspector import Inspector
    from boxaudit_engine.model import fitting

    plan = blueprint.read_config(Path(__file__).with_name("configs") / "paper_cascade.py")
    from mmdet.structures import DetDataSample

    torch.manual_seed(0)
    network, sample = blueprint.build(plan, None), read_dataset(options.labels, options.images).samples[0]
    image = Image.open(sample.path).convert("RGB").resize((1000, 600))
    shapes = {"img_shape": (600, 1000), "ori_shape": (600, 1000), "scale_factor": (1.0, 1.0)}

    @torch.no_grad()
    def predict(_: object) -> None:
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()
        network.test_step({"inputs": [pixels], "data_samples": [DetDataSample(metainfo=shapes)]})

    predict(None)
    (options.work / "B").write_text(str(b := median_seconds(predict, range(3))))
    yield "**B**: MMDetection's `predict`, Cascade R-CNN with Swin-T, 1000 x 600", f"{b:.2f} s", "", ""
    plan["classes"] = blueprint.class_names(network)
    inspector, jpeg = Inspector(fitting.adopt(MMDetectionDetector(plan, network, None, {}, None), None)), io.BytesIO()
    image.save(jpeg, "JPEG")
    labels, rois = tuple(replace(one, category="cat") for one in sample.labels[:8]), Thresholds(max_proposals=100)
    queries = [Query(jpeg.getvalue() + bytes(n), labels, "", "loss", rois) for n in range(4)]
    inspector.inspect(queries[0])
    taken = median_seconds(inspector.inspect, queries[1:])
    yield _against_b("That model through `--method loss`, 100 RoIs", taken, "B/5", options)


def audits(options: argparse.Namespace) -> Iterator[Row]:
    labels, coco = options.work / "labels.json", json.loads(options.labels.read_bytes())
    line = "audit", shutil.copyfile(options.labels, labels), "--images", options.images, "--out", options.work / "audit"
    first, memory = command(*line)
    shutil.copyfile(options.work / "audit/report.json", options.work / "first-report.json")
    b, images = float((options.work / "B").read_text()), len(coco["images"])
    yield (
        f"`audit` of {images} images, nothing cached",
        f"{first:.0f} s",
        f"{images} B/{images * b / first:.1f}",
        "B/6 each",
    )
    yield "Its peak memory", f"{memory:.2f} GB", "", "3 GB"
    for annotation in coco["annotations"][::100]:
        annotation["bbox"][0] += 3
    labels.write_text(json.dumps(coco))
    second, _ = command(*line)
    yield "A second `audit`, 1 % of the labels changed", f"{second:.1f} s", f"{first / second:.0f} times as fast", "20"


def inspections(options: argparse.Namespace) -> Iterator[Row]:
    from boxaudit_engine.inspector import Inspector

    model, dataset, salt = options.work / "audit/model", read_dataset(options.labels, options.images), count(1)
    samples = dataset.samples[:: len(dataset.samples) // NEW_IMAGES][:NEW_IMAGES]

    def unseen() -> list[Query]:
        """Bytes after a JPEG's end change its hash, and nothing else."""
        return [Query(s.path.read_bytes() + bytes(next(salt)), s.labels, s.name) for s in samples]

    def rows(through: str, inspect) -> Iterator[Row]:
        pairs = [(seconds(inspect, q), seconds(inspect, replace(q, labels=q.labels[1:]))) for q in unseen()]
        (new, edited), (slow, _) = np.quantile(pairs, [0.5, 0.95], axis=0)
        yield _against_b(f"A new image, {through}, p50", new, "B/20", options)
        yield "Its p95", f"{1000 * slow:,.0f} ms", f"{slow / new:.2f} times p50", "1.5"
        yield _against_b(f"The same image with edited labels, {through}", edited, "B/200", options)

    def audit_seconds(name: str, **backend: object) -> float:
        """For 3 n new images less that for n, which leaves out starting up."""
        taken = []
        for copies in (1, 3):
            (folder := options.work / f"{name}-{copies}").mkdir()
            queries = [query for _ in range(copies) for query in unseen()]
            coco = {"images": [], "annotations": [], "categories": [{"id": n, "name": n} for n in dataset.classes]}
            for id, query in enumerate(queries):
                (folder / f"{id}.jpg").write_bytes(query.image)
                coco["images"].append({"id": id, "file_name": f"{id}.jpg"})
                own = QuerySchema().dump(replace(query, image=b""))["annotations"]
                coco["annotations"] += [{"image_id": id, "category_id": a["category"], "bbox": a["bbox"]} for a in own]
            (folder / "labels.json").write_text(json.dumps(coco))
            taken.append(seconds(boxaudit.audit, folder, out=folder / "out", **backend))
        return (taken[1] - taken[0]) / (2 * len(samples))

    yield from rows("Python", Inspector.load(model).inspect)
    in_process = audit_seconds("local", model=model)
    with listening("serve", "--model", model) as url, boxaudit.Client(url) as client:

        def post(query: Query) -> None:
            client.inspect(query.image, QuerySchema().dump(replace(query, image=b""))["annotations"], name=query.name)

        yield from rows("REST", post)
        remote = audit_seconds("remote", url=url)
    yield (
        "`audit --url`, each image",
        f"{1000 * remote:.0f} ms",
        f"{in_process / remote:.0%} of the in-process rate",
        "90%",
    )


def predictions(options: argparse.Namespace) -> Iterator[Row]:
    from cleanlab.object_detection import rank

    labels_and_results(folder := options.work / "5000", 5000)
    command("corrupt", folder / "labels.json", "--out", folder)
    ours, _ = command("audit", folder / "noisy.json", "--predictions", folder / "results.json", "--out", folder / "out")
    samples, found = read_dataset(folder / "noisy.json").samples[:CLEANLAB_IMAGES], {}
    for result in json.loads((folder / "results.json").read_bytes()):
        x, y, w, h = result["bbox"]
        found.setdefault((result["image_id"], result["category_id"]), []).append([x, y, x + w, y + h, result["score"]])
    given = {"labels": [], "predictions": []}
    for image, sample in enumerate(samples):
        classes = np.array([int(label.category.split()[1]) for label in sample.labels], dtype=int)
        given["labels"].append({"bboxes": np.reshape([one.xyxy for one in sample.labels], (-1, 4)), "labels": classes})
        given["predictions"].append([np.reshape(found.get((image, c), []), (-1, 5)) for c in range(80)])
    functions = rank.compute_overlooked_box_scores, rank.compute_badloc_box_scores, rank.compute_swap_box_scores
    theirs = sum(seconds(function, **given) for function in functions) * 5000 / CLEANLAB_IMAGES
    ratio = f"{theirs / ours:.1f} times cleanlab's scores ({theirs:.0f} s)"
    yield "`audit --predictions`, 5,000 images, 80 classes", f"{ours:.1f} s", ratio, "10"


def reading(options: argparse.Namespace) -> Iterator[Row]:
    from pycocotools.coco import COCO

    labels_and_results(folder := options.work / "million", 142_858, with_results=False)
    with contextlib.redirect_stdout(None):
        theirs = min(seconds(COCO, folder / "labels.json") for _ in range(2))
    ours = min(seconds(lambda: rules.all_findings(read_dataset(folder / "labels.json"))) for _ in range(2))
    ratio = f"{ours / theirs:.2f} of pycocotools' time ({theirs:.1f} s)"
    yield "Reading and rule-checking 1 million COCO boxes", f"{ours:.1f} s", ratio, "1"
    yield "`boxaudit --help`", f"{median_seconds(lambda _: command('--help'), range(5)):.2f} s", "", "0.3 s"


def growth(options: argparse.Namespace) -> Iterator[Row]:
    """Everything else that a user waits for, on 5,000 and on 50,000 images."""
    from boxaudit.datasets.reading import DatasetFiles
    from boxaudit.reports.report import write_report

    small, taken = options.work / "5000", {}
    report, truth = boxaudit.read_report(small / "out"), json.loads((small / "truth.json").read_bytes())
    coco, rng = json.loads((small / "noisy.json").read_bytes()), np.random.default_rng(0)
    for times in (1, 10):
        (folder := options.work / f"times-{times}").mkdir()
        (data := folder / "data").mkdir()
        copies, out = range(times), folder / "out"
        (data / "l.json").write_text(json.dumps(larger := _repeated(coco, times)))
        for image in larger["images"]:
            (file := data / image["file_name"]).parent.mkdir(exist_ok=True)
            Image.fromarray(rng.integers(256, size=(24, 32), dtype=np.uint8)).resize((640, 480)).save(file)
        errors = [error | {"image": f"{n}/{error['image']}"} for n in copies for error in truth["errors"]]
        (folder / "truth.json").write_text(json.dumps({"errors": errors}))
        big = replace(
            report, proposals=tuple(replace(p, image=f"{n}/{p.image}") for p in report.proposals for n in copies)
        )
        out.mkdir()
        DatasetFiles(data).note_in(out, dataset := read_dataset(data))

        def review(out: Path = out) -> None:
            with listening("review", out, "--no-browser") as url:
                httpx.get(f"{url}overview").raise_for_status()

        own = {
            f"Writing a report of {len(report.proposals):,} proposals": seconds(write_report, big, dataset, out),
            "Reading it": seconds(boxaudit.read_report, out),
            "Starting `review`": seconds(review),
            "`describe`": command("describe", data)[0],
            "`check`": command("check", data, "--ignore", "duplicate_label")[0],
            "`split`": command("split", data)[0],
            "`agree`": command("agree", data, data)[0],
            "`corrupt`": command("corrupt", data, "--out", folder / "noisy")[0],
            "`evaluate`": command("evaluate", out, "--truth", folder / "truth.json", "--out", folder)[0],
            "`apply --above 0.5`": command("apply", out, "--above", 0.5, "--labels-only", "--out", folder / "fixed")[0],
        }
        taken = {work: [*taken.get(work, []), value] for work, value in own.items()}
    for work, (usual, large) in taken.items():
        yield f"{work}, 5,000 and 50,000 images", f"{usual:.1f} s, {large:.1f} s", f"{large / usual:.1f} times", "10"


def memory(options: argparse.Namespace) -> Iterator[Row]:
    """The images are copies, whose features are cached, but for one in a hundred."""
    coco, folder = _repeated(json.loads(options.labels.read_bytes()), 10), options.work / "tenfold"
    for number, image in enumerate(coco["images"]):
        (file := folder / image["file_name"]).parent.mkdir(parents=True, exist_ok=True)
        original = (options.images / image["file_name"].partition("/")[2]).read_bytes()
        file.write_bytes(original + b"new" * (number % 100 == 0))
    (folder / "labels.json").write_text(json.dumps(coco))
    peak = command("audit", folder, "--out", options.work / "tenfold-audit")[1]
    yield "Peak memory of `audit` on ten copies of those images", f"{peak:.2f} GB", "", "3 GB"


def _repeated(coco: dict, times: int) -> dict:
    """Each copy of the images is in a folder of its own."""
    copies = range(times)
    images = [
        i | {"id": f"{n}-{i['id']}", "file_name": f"{n}/{i['file_name']}"} for n in copies for i in coco["images"]
    ]
    labels = [
        a | {"id": f"{n}-{a['id']}", "image_id": f"{n}-{a['image_id']}"} for n in copies for a in coco["annotations"]
    ]
    return coco | {"images": images, "annotations": labels}


PARTS = {part.__name__: part for part in (baseline, audits, inspections, predictions, reading, growth, memory)}

if __name__ == "__main__":
    main()
