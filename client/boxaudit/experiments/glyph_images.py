"""`emnist-det`: handwritten glyphs on photographs, a detection dataset whose labels are exact."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image

from boxaudit.experiments.glyph_files import Glyphs, read_glyphs
from boxaudit_core import geometry, images
from boxaudit_core.errors import BoxauditError, DatasetError, ImageError
from boxaudit_core.formats.coco_writer import write_coco
from boxaudit_core.formats.files import images_below
from boxaudit_core.geometry import Array, Box
from boxaudit_core.records import Dataset, Label, Sample
from boxaudit_core.runtime.progress import Progress
from boxaudit_core.runtime.seeds import require_seed
from boxaudit_core.runtime.storage import require_empty

SIZE, GLYPHS_PER_IMAGE, GLYPH_SIZE, OPACITY = 320, (1, 8), (20, 100), (0.5, 1.0)
# The share of the glyphs, and of the photographs, that only the test images show.
TEST_SHARE = 0.2
# Ink differs from the mean colour behind it by this distance in RGB. A glyph that nobody can see would be an error.
MIN_CONTRAST = 60
_TRIES = 20


def emnist_det(
    glyphs: str | Path,
    backgrounds: str | Path,
    *,
    out: str | Path,
    train: int = 20_000,
    test: int = 2_000,
    seed: int = 0,
    progress: bool = False,
) -> None:
    """Write that many training and test images into `out`, with their COCO labels train.json and test.json."""
    if min(train, test) < 0:
        raise BoxauditError(f"The numbers of images cannot be negative, got {train} and {test}.")
    source, photographs, out = read_glyphs(Path(glyphs)), images_below(Path(backgrounds)), Path(out)
    if min(len(source.ink), len(photographs)) < 2:
        raise DatasetError(
            f"Found {len(source.ink)} glyphs in {glyphs} and {len(photographs)} images in {backgrounds}. "
            "Training and test share none, so it takes at least two of each."
        )
    require_empty(out)
    rng, ids = np.random.default_rng(require_seed(seed)), count(1)
    pools = zip(_halves(len(source.ink), rng), _halves(len(photographs), rng), rng.spawn(2), strict=True)
    for (split, wanted), (own, behind, rng) in zip({"train": train, "test": test}.items(), pools, strict=True):
        (out / split).mkdir(parents=True)
        samples, pool = [], Glyphs(source.ink[own], source.names[own])
        photograph = lru_cache(512)(lambda index: _photograph(photographs[index]))
        for number in Progress(progress).over(range(wanted), f"Drawing {split} images"):
            image, drawn = _draw(pool, photograph, behind, rng)
            image.save(file := out / f"{split}/{number:06}.jpg", quality=92)
            labels = tuple(Label(next(ids), name, xyxy) for name, xyxy in drawn)
            samples.append(Sample(f"{split}/{file.name}", file, image.size, labels))
        write_coco(
            Dataset("coco", tuple(np.unique(source.names).tolist()), tuple(samples), (), {}), out / f"{split}.json"
        )


def _halves(items: int, rng: np.random.Generator) -> Sequence[Array]:
    return np.split(rng.permutation(items), [items - max(round(TEST_SHARE * items), 1)])


def _photograph(file: Path) -> Image.Image:
    try:
        image = images.decode(file, at_least=2 * SIZE)
    except ImageError as error:
        raise DatasetError(f"{file}: {error}") from error
    return image.reduce(max(min(image.size) // (2 * SIZE), 1))


def _draw(
    glyphs: Glyphs, photograph: Callable[[int], Image.Image], behind: Array, rng: np.random.Generator
) -> tuple[Image.Image, list[tuple[str, Box]]]:
    whole = photograph(int(rng.choice(behind)))
    side = min(whole.size) * rng.uniform(0.5, 1)
    x, y = rng.uniform(0, np.subtract(whole.size, side))
    image = whole.resize((SIZE, SIZE), Image.Resampling.BILINEAR, (x, y, x + side, y + side))
    drawn: list[tuple[str, Box]] = []
    for index in rng.integers(len(glyphs.ink), size=rng.integers(GLYPHS_PER_IMAGE[0], GLYPHS_PER_IMAGE[1] + 1)):
        mask = _mask(glyphs.ink[index], rng)
        corners = rng.integers(np.subtract(SIZE + 1, mask.size), size=(_TRIES, 2))
        places = np.hstack([corners, corners + mask.size])
        free = places[~geometry.iou(places, geometry.stack(box for _, box in drawn)).any(1)]
        if len(free):
            box, opacity = tuple(free[0].tolist()), rng.uniform(*OPACITY)
            colours = rng.integers(256, size=(_TRIES, 3))
            contrast = opacity * np.linalg.norm(colours - np.asarray(image.crop(box)).mean((0, 1)), axis=1)
            colour = colours[np.minimum(contrast, MIN_CONTRAST).argmax()]
            image.paste(tuple(colour.tolist()), box, Image.fromarray((np.asarray(mask) * opacity).astype(np.uint8)))
            drawn.append((str(glyphs.names[index]), box))
    return image, drawn


def _mask(ink: Array, rng: np.random.Generator) -> Image.Image:
    """The glyph cut to its ink, with a longer side of a random size."""
    glyph = Image.fromarray(ink).crop(Image.fromarray(ink > 64).getbbox())
    zoom = rng.uniform(*GLYPH_SIZE) / max(glyph.size)
    return glyph.resize(
        (max(round(glyph.width * zoom), 1), max(round(glyph.height * zoom), 1)), Image.Resampling.BICUBIC
    )
