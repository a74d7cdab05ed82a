"""`corrupt`: a copy of a dataset's labels with the paper's errors in it, and the truth beside it."""

import json
from pathlib import Path

from boxaudit.datasets.reading import DatasetFiles
from boxaudit_core.errors import BoxauditError
from boxaudit_core.formats.coco_writer import write_coco
from boxaudit_core.noise import simulation
from boxaudit_core.records import Truth
from boxaudit_core.records.schemas import TruthSchema
from boxaudit_core.runtime.progress import Progress
from boxaudit_core.runtime.seeds import require_seed
from boxaudit_core.runtime.storage import write_atomically


def corrupt(
    dataset: str | Path,
    images: str | Path | None = None,
    *,
    out: str | Path,
    gamma: float = simulation.GAMMA,
    format: str | None = None,
    names: str | Path | None = None,
    split: str | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Truth:
    """Write noisy.json, in COCO format, and truth.json into `out`. `gamma` is the share of labels to corrupt."""
    if not 0 <= gamma <= 1:
        raise BoxauditError(f"gamma is a share of the labels, from 0 to 1; got {gamma}.")
    read, noisy = DatasetFiles(dataset, images, format, names, split).read(Progress(progress)), Path(out, "noisy.json")
    if noisy.resolve() in {(read.root / sample.file).resolve() for sample in read.samples if sample.file}:
        raise BoxauditError(f"That would write over {noisy}, which it reads. Choose another folder with --out.")
    made = simulation.simulate(read, gamma, require_seed(seed))
    truth = Truth(made.errors, sum(len(sample.labels) for sample in made.noisy.samples))
    noisy.parent.mkdir(parents=True, exist_ok=True)
    write_coco(made.noisy, noisy)
    write_atomically(noisy.with_name("truth.json"), json.dumps(TruthSchema().dump(truth)).encode())
    return truth
