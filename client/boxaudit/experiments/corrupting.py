"""`corrupt`: a copy of a dataset's labels with the paper's errors in it, and the truth beside it."""

from pathlib import Path

from boxaudit.datasets.reading import DatasetFiles
from boxaudit.experiments.truth_files import write_truth
from boxaudit_core import defaults
from boxaudit_core.errors import BoxauditError
from boxaudit_core.formats.coco_writer import write_coco
from boxaudit_core.noise import simulation
from boxaudit_core.records import Truth
from boxaudit_core.runtime.progress import Progress
from boxaudit_core.runtime.seeds import require_seed


def corrupt(
    dataset: str | Path,
    images: str | Path | None = None,
    *,
    out: str | Path,
    gamma: float = defaults.GAMMA,
    format: str | None = None,
    names: str | Path | None = None,
    split: str | None = None,
    seed: int = defaults.SEED,
    progress: bool = False,
) -> Truth:
    """Plant the paper's errors in a copy of a dataset's labels: drops, flips, shifts and spawns.

    Args:
        dataset: A label file or a dataset's folder, in any format that boxaudit reads.
        images: The folder of images, if they are not with the labels.
        out: The folder for noisy.json, which holds the labels as COCO, and truth.json.
        gamma: The share of the labels to corrupt. Each type of error gets a quarter of it.
        format: The label format. By default it is recognised from the files.
        names: A file of class names, for a format that only numbers its classes.
        split: The one split to use. By default, all of them.
        seed: Chooses the errors. The same seed gives the same files.
        progress: Whether to show progress on standard error.

    Returns:
        The errors that were planted, as truth.json has them.

    Raises:
        BoxauditError: If `gamma` or `seed` is out of range, or noisy.json would replace a file that is being read.
        DatasetError: If the dataset cannot be read, or has no labels or fewer than two images of known size.
    """
    if not 0 <= gamma <= 1:
        raise BoxauditError(f"gamma is a share of the labels, from 0 to 1; got {gamma}.")
    clean = DatasetFiles(dataset, images, format, names, split).read(Progress(progress))
    noisy_file = Path(out, "noisy.json")
    label_files = {(clean.root / sample.file).resolve() for sample in clean.samples if sample.file}
    if noisy_file.resolve() in label_files:
        raise BoxauditError(f"That would write over {noisy_file}, which it reads. Choose another folder with --out.")

    simulated = simulation.simulate(clean, gamma, require_seed(seed))
    label_count = sum(len(sample.labels) for sample in simulated.noisy.samples)
    truth = Truth(simulated.errors, labels=label_count)
    noisy_file.parent.mkdir(parents=True, exist_ok=True)
    write_coco(simulated.noisy, noisy_file)
    write_truth(truth, noisy_file.with_name("truth.json"))
    return truth
