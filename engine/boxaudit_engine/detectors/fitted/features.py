"""Gives each image's projected feature maps, from the cache or else from the backbones."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

import numpy as np
from PIL import Image

from boxaudit_core import images
from boxaudit_core.geometry import Array, Size
from boxaudit_core.runtime.hashing import digest_of
from boxaudit_core.runtime.parallel import parallel_map
from boxaudit_core.runtime.progress import Progress
from boxaudit_engine.backbones import canvas, hardware, networks
from boxaudit_engine.backbones.networks import RawMaps
from boxaudit_engine.backbones.projection import Maps, Projection
from boxaudit_engine.backbones.spec import BackboneSpec
from boxaudit_engine.cache import DiskCache
from boxaudit_engine.evidence import ImageRef

# The projection is fitted on this many images.
PROJECTION_IMAGES = 24
# Several batches are under way at once, so that some are being decoded while another is in the backbones.
BATCHES_AT_ONCE = 3


class FeatureExtractor:
    """The frozen part of the fitted detector: the backbones, the canvas's side in cells, and the projection."""

    def __init__(self, spec: BackboneSpec, side: int, projection: Projection, cache: DiskCache | None) -> None:
        self.spec = spec
        self.side = side
        self.projection = projection
        self._cache = cache

    @classmethod
    def fit(
        cls, spec: BackboneSpec, side: int, image_refs: Sequence[ImageRef], cache: DiskCache, progress: Progress
    ) -> "FeatureExtractor":
        """Fit the projection on a sample of the images, and then put the maps of all of them in the cache."""
        image_refs = _distinct(image_refs)
        projection = _fit_projection(spec, side, image_refs, cache, progress)
        extractor = cls(spec, side, projection, cache)
        extractor._fill_cache(image_refs, cache, progress)
        return extractor

    def maps(self, image_ref: ImageRef) -> Maps:
        def compute() -> Maps:
            (raw,) = _raw_maps(self.spec, self.side, [image_ref])
            return self.projection(raw)

        if self._cache is None:
            return compute()
        return self._cache.get(self._cache_key(image_ref), compute)

    def blank_maps(self) -> Maps:
        """The maps of a black image, which are not cached."""
        image = Image.new("RGB", (64, 48))
        (raw,) = networks.raw_maps(self.spec, [image], canvas.grid(image.size, self.side))
        return self.projection(raw)

    def canvas_scale(self, size_wh: Size) -> Array:
        """(4,): what to multiply an xyxy box in an image's pixels by, to put it on that image's canvas."""
        canvas_wh = np.multiply(canvas.grid(size_wh, self.side), canvas.CELL)
        return np.tile(canvas_wh / size_wh, 2)

    def _fill_cache(self, image_refs: Sequence[ImageRef], cache: DiskCache, progress: Progress) -> None:
        def extract(batch: list[ImageRef]) -> list[ImageRef]:
            for image_ref, raw in zip(batch, _raw_maps(self.spec, self.side, batch), strict=True):
                cache.put(self._cache_key(image_ref), self.projection(raw))
            return batch

        uncached = [image_ref for image_ref in image_refs if self._cache_key(image_ref) not in cache]
        batches = _batches_of_one_shape(uncached, self.side)
        extracted = chain.from_iterable(parallel_map(extract, batches, BATCHES_AT_ONCE))
        for _ in progress.over(extracted, "Extracting features", len(uncached)):
            pass

    def _cache_key(self, image_ref: ImageRef) -> str:
        backbones = self.spec.cache_key(hardware.precision())
        return f"{image_ref.digest}-{self.side}-{self.projection.digest[:24]}-{backbones}"


def _fit_projection(
    spec: BackboneSpec, side: int, image_refs: Sequence[ImageRef], cache: DiskCache, progress: Progress
) -> Projection:
    # The sample depends on the images' content alone, so that cached features outlast any edit to the labels.
    sample = sorted(image_refs, key=lambda image_ref: image_ref.digest)[:PROJECTION_IMAGES]

    def compute() -> dict[str, Array]:
        maps = (_raw_maps(spec, side, [image_ref])[0] for image_ref in progress.over(sample, "Sampling features"))
        return Projection.fit(spec, maps).weights

    digests = [image_ref.digest for image_ref in sample]
    key = digest_of(digests, side, spec.cache_key(hardware.precision()))
    return Projection(cache.get(key, compute))


def _raw_maps(spec: BackboneSpec, side: int, batch: Sequence[ImageRef]) -> list[RawMaps]:
    """The images of `batch` must have canvases of the same shape."""
    grid_wh = canvas.grid(batch[0].size_wh, side)
    longest_side = max(grid_wh) * canvas.CELL
    decoded = [images.decode(image_ref.content, at_least=longest_side) for image_ref in batch]
    return networks.raw_maps(spec, decoded, grid_wh)


def _batches_of_one_shape(image_refs: Sequence[ImageRef], side: int) -> list[list[ImageRef]]:
    by_grid = defaultdict(list)
    for image_ref in image_refs:
        by_grid[canvas.grid(image_ref.size_wh, side)].append(image_ref)

    batch_size = hardware.batch_size()
    batches = []
    for group in by_grid.values():
        for start in range(0, len(group), batch_size):
            batches.append(group[start : start + batch_size])
    return batches


def _distinct(image_refs: Sequence[ImageRef]) -> list[ImageRef]:
    by_digest = {image_ref.digest: image_ref for image_ref in image_refs}
    return list(by_digest.values())
