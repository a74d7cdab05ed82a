"""How often `check --since` fails a batch of 30 new images, by the share of errors in its labels.

A scratch git repository holds the images that the model is fitted on. Each batch is drawn from the others.
"""

import argparse
import json
import shutil
import subprocess
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np

import boxaudit
from boxaudit_engine import inspector

BATCH, HELD_OUT, RATES = 30, 0.3, (0, 0.02, 0.05, 0.1, 0.2)
# Errors are planted in all the held-out images this many times, and each batch is drawn from one planting.
PLANTINGS = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path, help="a COCO file")
    parser.add_argument("images", type=Path)
    parser.add_argument("--work", type=Path, default=Path("build/gate"))
    parser.add_argument("--batches", type=int, default=200)
    options = parser.parse_args()
    work, coco, rng = options.work, json.loads(options.labels.read_bytes()), np.random.default_rng(0)
    held_out = set(boxaudit.split(options.labels, options.images, sizes=(1 - HELD_OUT, HELD_OUT))["images"]["val"])
    fitted_on, pool = (
        _only(coco, [i for i in coco["images"] if (i["file_name"] in held_out) == own]) for own in (False, True)
    )
    (repository := work / "repository").mkdir(parents=True, exist_ok=True)
    (work / "pool.json").write_text(json.dumps(pool))

    def deliver(document: dict, images: list[dict]) -> None:
        (repository / "labels.json").write_text(json.dumps(document))
        for name in (image["file_name"] for image in images):
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(options.images / name, repository / name)

    def git(command: str) -> None:
        identity = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.com"]
        subprocess.run(["git", *identity, *command.split()], cwd=repository, check=True, capture_output=True)

    if not (work / "model").exists():
        deliver(fitted_on, fitted_on["images"])
        for command in ("init", "add --all", "commit --message labels"):
            git(command)
        boxaudit.fit(repository, out=work / "model")
    print("| Errors | Batches that fail | Mean estimate |\n|---|---|---|")
    with _remembering(work / "model"):
        for rate in RATES:
            results = []
            for number in range(options.batches):
                if number < PLANTINGS:
                    boxaudit.corrupt(
                        work / "pool.json", options.images, out=work / str(number), gamma=rate, seed=number
                    )
                noisy = json.loads((work / f"{number % PLANTINGS}/noisy.json").read_bytes())
                batch = _only(noisy, rng.choice(noisy["images"], BATCH, replace=False).tolist())
                new = [one | {"id": f"new-{one['id']}"} for one in batch["annotations"]]
                git("clean --force -d")
                both = {"images": fitted_on["images"] + batch["images"], "annotations": fitted_on["annotations"] + new}
                deliver(fitted_on | both, batch["images"])
                results.append(boxaudit.check(repository, since="HEAD", model=work / "model"))
                assert results[-1].images == BATCH
            failed, estimate = np.mean([(not one.passed, one.error_rate.rate) for one in results], axis=0)
            print(f"| {rate:.0%} | {failed:.1%} | {estimate:.1%} |", flush=True)


def _only(coco: dict, images: list[dict]) -> dict:
    ids = {image["id"] for image in images}
    return coco | {"images": images, "annotations": [one for one in coco["annotations"] if one["image_id"] in ids]}


def _remembering(model: Path) -> ExitStack:
    """The batches share their images, so one inspector serves them all, and answers each question once."""
    stack, loaded = ExitStack(), inspector.Inspector.load(model)
    answer = cache(loaded.inspect)

    def inspect(query):
        return answer(replace(query, labels=tuple(replace(one, id=0, place=None) for one in query.labels)))

    stack.enter_context(patch.multiple(inspector, REMEMBERED_VIEWS=10**4, REMEMBERED_BYTES=2**32))
    stack.enter_context(patch.object(loaded, "inspect", inspect))
    stack.enter_context(patch.object(inspector.Inspector, "load", lambda _: loaded))
    return stack


if __name__ == "__main__":
    main()
