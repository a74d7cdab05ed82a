"""`emnist-det`: handwritten glyphs on photographs, a detection dataset whose labels are exact."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image

from boxaudit.experiments.glyph_files import Glyphs, read_glyphs
from boxaudit_core import defaults, geometry, images
from boxaudit_core.errors import BoxauditError, DatasetError, ImageError
from boxaudit_core.formats.coco_writer import write_coco
from boxaudit_core.formats.files import images_below
from boxaudit_core.geometry import Array, Box, Size
from boxaudit_core.records import Dataset, Label, Sample
from boxaudit_core.runtime.progress import Progress
from boxaudit_core.runtime.seeds import require_seed
from boxaudit_core.runtime.storage import require_empty

# The side of an image, in pixels.
SIZE = 320
# These three are ranges, from the least to the most. A glyph's size is its longer side, in pixels.
GLYPHS_PER_IMAGE = (1, 8)
GLYPH_SIZE = (20, 100)
OPACITY = (0.5, 1.0)
# The share of the glyphs, and of the photographs, that only the test images show.
TEST_SHARE = 0.2
# The least distance in RGB between ink and the mean colour behind it. An invisible glyph would be a label error.
MIN_CONTRAST = 60
# A glyph's box is drawn around the pixels that have more ink than this, out of 255.
_MIN_INK = 64
# How many places, and how many colours, are tried for each glyph.
_TRIES = 20
_CACHED_PHOTOGRAPHS = 512

_PixelBox = tuple[int, int, int, int]


def emnist_det(
    glyphs: str | Path,
    backgrounds: str | Path,
    *,
    out: str | Path,
    train: int = defaults.TRAIN_IMAGES,
    test: int = defaults.TEST_IMAGES,
    seed: int = defaults.SEED,
    progress: bool = False,
) -> None:
    """Make a dataset like the paper's EMNIST-Det, by drawing glyphs on crops of photographs.

    Args:
        glyphs: A file of glyphs and their classes: IDX with its labels file beside it, CSV or NPZ. It may be gzipped.
        backgrounds: A folder of photographs.
        out: A new or empty folder. It gets the images in train/ and test/, and their COCO labels in train.json
            and test.json.
        train: The number of training images.
        test: The number of test images. They share no glyph and no photograph with the training images.
        seed: Chooses everything that is random. The same seed gives the same dataset.
        progress: Whether to show progress on standard error.

    Raises:
        BoxauditError: If a number of images or the seed is out of range, or `out` is not empty.
        DatasetError: If the glyphs or a photograph cannot be read, or there are fewer than two of either.
    """
    if min(train, test) < 0:
        raise BoxauditError(f"The numbers of images cannot be negative, got {train} and {test}.")
    all_glyphs = read_glyphs(Path(glyphs))
    photographs = images_below(Path(backgrounds))
    if min(len(all_glyphs.ink), len(photographs)) < 2:
        raise DatasetError(
            f"Found {len(all_glyphs.ink)} glyphs in {glyphs} and {len(photographs)} images in {backgrounds}. "
            "Training and test share none, so it takes at least two of each."
        )
    out = Path(out)
    require_empty(out)

    rng = np.random.default_rng(require_seed(seed))
    glyph_indices = _train_test_split(len(all_glyphs.ink), rng)
    photograph_indices = _train_test_split(len(photographs), rng)
    image_counts = {"train": train, "test": test}
    classes = tuple(np.unique(all_glyphs.names).tolist())
    label_ids = count(1)
    for split, split_rng in zip(image_counts, rng.spawn(2), strict=True):
        painter = _Painter(
            glyphs=Glyphs(all_glyphs.ink[glyph_indices[split]], all_glyphs.names[glyph_indices[split]]),
            photographs=[photographs[index] for index in photograph_indices[split]],
            rng=split_rng,
        )
        (out / split).mkdir(parents=True)
        samples = []
        for number in Progress(progress).over(range(image_counts[split]), f"Drawing {split} images"):
            image, objects = painter.draw_image()
            name = f"{split}/{number:06}.jpg"
            image.save(out / name, quality=92)
            labels = tuple(Label(next(label_ids), category, xyxy) for category, xyxy in objects)
            samples.append(Sample(name=name, path=out / name, size_wh=image.size, labels=labels))
        dataset = Dataset(format="coco", classes=classes, samples=tuple(samples), findings=(), counts={})
        write_coco(dataset, out / f"{split}.json")


def _train_test_split(items: int, rng: np.random.Generator) -> dict[str, Array]:
    """The indices of each split's items. The test split gets at least one."""
    order = rng.permutation(items)
    test_count = max(round(TEST_SHARE * items), 1)
    return {"train": order[:-test_count], "test": order[-test_count:]}


class _Painter:
    """Draws random images from one split's glyphs and photographs."""

    def __init__(self, glyphs: Glyphs, photographs: Sequence[Path], rng: np.random.Generator) -> None:
        self._glyphs = glyphs
        self._photographs = photographs
        self._rng = rng
        self._read_photograph = lru_cache(_CACHED_PHOTOGRAPHS)(_read_photograph)

    def draw_image(self) -> tuple[Image.Image, list[tuple[str, Box]]]:
        """An image, and the class and the box of each glyph on it. A glyph that finds no free place is left out."""
        image = self._background()
        fewest, most = GLYPHS_PER_IMAGE
        glyph_count = self._rng.integers(fewest, most + 1)
        objects: list[tuple[str, Box]] = []
        for index in self._rng.integers(len(self._glyphs.ink), size=glyph_count):
            mask = self._resized_mask(self._glyphs.ink[index])
            box = self._free_place(mask.size, taken=geometry.stack(xyxy for _, xyxy in objects))
            if box is not None:
                self._paint(image, mask, box)
                objects.append((str(self._glyphs.names[index]), box))
        return image, objects

    def _background(self) -> Image.Image:
        """A square crop of a photograph, at least half as wide as its shorter side."""
        index = int(self._rng.integers(len(self._photographs)))
        photograph = self._read_photograph(self._photographs[index])
        side = min(photograph.size) * self._rng.uniform(0.5, 1)
        x, y = self._rng.uniform(0, np.subtract(photograph.size, side))
        return photograph.resize((SIZE, SIZE), Image.Resampling.BILINEAR, box=(x, y, x + side, y + side))

    def _resized_mask(self, ink: Array) -> Image.Image:
        """The glyph cropped to its ink, at a random size."""
        glyph = Image.fromarray(ink).crop(Image.fromarray(ink > _MIN_INK).getbbox())
        zoom = self._rng.uniform(*GLYPH_SIZE) / max(glyph.size)
        width = max(round(glyph.width * zoom), 1)
        height = max(round(glyph.height * zoom), 1)
        return glyph.resize((width, height), Image.Resampling.BICUBIC)

    def _free_place(self, size_wh: Size, taken: Array) -> _PixelBox | None:
        """A random box of that size that overlaps none of the `taken` boxes (N, 4)."""
        corners = self._rng.integers(np.subtract(SIZE + 1, size_wh), size=(_TRIES, 2))
        candidates = np.hstack([corners, corners + size_wh])
        free = candidates[~geometry.iou(candidates, taken).any(1)]
        return tuple(free[0].tolist()) if len(free) else None

    def _paint(self, image: Image.Image, mask: Image.Image, box: _PixelBox) -> None:
        opacity = self._rng.uniform(*OPACITY)
        colours = self._rng.integers(256, size=(_TRIES, 3))
        background_colour = np.asarray(image.crop(box)).mean((0, 1))
        contrast = opacity * np.linalg.norm(colours - background_colour, axis=1)
        # The first colour with enough contrast, or else the one with the most.
        colour = colours[np.minimum(contrast, MIN_CONTRAST).argmax()]
        alpha = Image.fromarray((np.asarray(mask) * opacity).astype(np.uint8))
        image.paste(tuple(colour.tolist()), box, alpha)


def _read_photograph(file: Path) -> Image.Image:
    """Decode it, and shrink it while its smallest crop still fills an image."""
    try:
        image = images.decode(file, at_least=2 * SIZE)
    except ImageError as error:
        raise DatasetError(f"{file}: {error}") from error
    return image.reduce(max(min(image.size) // (2 * SIZE), 1))
