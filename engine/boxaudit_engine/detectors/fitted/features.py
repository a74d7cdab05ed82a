"""Gives each image's projected feature maps, from the cache or else from the backbones. The cache holds tiles."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby, islice

import numpy as np
from PIL import Image

from boxaudit_core import images
from boxaudit_core.geometry import Array
from boxaudit_core.runtime.hashing import digest_of
from boxaudit_core.runtime.parallel import parallel_map
from boxaudit_core.runtime.progress import Progress
from boxaudit_engine.backbones import hardware, networks
from boxaudit_engine.backbones.canvas import CELL, Canvas, Tile
from boxaudit_engine.backbones.networks import RawMaps
from boxaudit_engine.backbones.projection import Maps, Projection
from boxaudit_engine.backbones.spec import LEVELS, BackboneSpec
from boxaudit_engine.cache import DiskCache
from boxaudit_engine.evidence import ImageRef

# The projection is fitted on one tile of each of this many images.
PROJECTION_IMAGES = 24
# Several batches are under way at once, so that some are being decoded while another is in the backbones.
BATCHES_AT_ONCE = 3


class _Pixels:
    """An image's tiles as pictures. The file is decoded when the first is wanted."""

    def __init__(self, image_ref: ImageRef, canvas: Canvas) -> None:
        self.image_ref = image_ref
        self._grid_wh = canvas.grid(image_ref.size_wh)

    @cached_property
    def _decoded(self) -> Image.Image:
        return images.decode(self.image_ref.content, at_least=max(self._grid_wh) * CELL)

    def of(self, tile: Tile) -> Image.Image:
        if tile.grid_wh == self._grid_wh:
            return self._decoded
        # Exact at the far edges, where Pillow refuses a box that a rounding error takes past the image.
        x1, y1, x2, y2 = np.multiply(tile.outer, np.tile(self._decoded.size, 2)) / np.tile(self._grid_wh, 2)
        size_wh = tile.grid_wh[0] * CELL, tile.grid_wh[1] * CELL
        return self._decoded.resize(size_wh, Image.Resampling.BICUBIC, box=(x1, y1, x2, y2))


@dataclass(frozen=True)
class FeatureExtractor:
    """The frozen part of the fitted detector: the backbones, the canvas and the projection."""

    spec: BackboneSpec
    canvas: Canvas
    projection: Projection
    cache: DiskCache | None

    @classmethod
    def fit(
        cls, spec: BackboneSpec, canvas: Canvas, image_refs: Sequence[ImageRef], cache: DiskCache, progress: Progress
    ) -> "FeatureExtractor":
        """Fit the projection on a sample of the images, and then put the maps of all of them in the cache."""
        image_refs = list({image_ref.digest: image_ref for image_ref in image_refs}.values())
        extractor = cls(spec, canvas, _fit_projection(spec, canvas, image_refs, cache, progress), cache)
        extractor._fill_cache(image_refs, cache, progress)
        return extractor

    def maps(self, image_ref: ImageRef) -> Maps:
        """The maps of the whole canvas."""
        pixels = _Pixels(image_ref, self.canvas)
        tiles = self.canvas.tiles(image_ref.size_wh)
        if len(tiles) == 1:
            return self._tile_maps(pixels, tiles[0])
        rows = []
        for _, row in groupby(tiles, key=lambda tile: tile.inner[1]):
            rows.append(_joined([_inner_part(self._tile_maps(pixels, tile), tile) for tile in row], axis=1))
        return _joined(rows, axis=0)

    def tile_maps(self, image_ref: ImageRef, tile: Tile) -> Maps:
        """The maps of one tile, with its margins."""
        return self._tile_maps(_Pixels(image_ref, self.canvas), tile)

    def blank_maps(self) -> Maps:
        """The maps of a black image, which are not cached."""
        image = Image.new("RGB", (64, 48))
        (raw,) = networks.raw_maps(self.spec, [image], self.canvas.grid(image.size))
        return self.projection(raw)

    def _tile_maps(self, pixels: _Pixels, tile: Tile) -> Maps:
        def compute() -> Maps:
            (raw,) = networks.raw_maps(self.spec, [pixels.of(tile)], tile.grid_wh)
            return self.projection(raw)

        if self.cache is None:
            return compute()
        return self.cache.get(self._cache_key(pixels.image_ref, tile), compute)

    def _fill_cache(self, image_refs: Sequence[ImageRef], cache: DiskCache, progress: Progress) -> None:
        uncached = {}
        for image_ref in image_refs:
            tiles = self.canvas.tiles(image_ref.size_wh)
            uncached[image_ref] = [tile for tile in tiles if self._cache_key(image_ref, tile) not in cache]

        def extract(batch: list[tuple[_Pixels, Tile]]) -> range:
            pictures = [pixels.of(tile) for pixels, tile in batch]
            raw_maps = networks.raw_maps(self.spec, pictures, batch[0][1].grid_wh)
            for (pixels, tile), raw in zip(batch, raw_maps, strict=True):
                cache.put(self._cache_key(pixels.image_ref, tile), self.projection(raw))
            return range(len(batch))

        extracted = chain.from_iterable(parallel_map(extract, self._batches(uncached), BATCHES_AT_ONCE))
        for _ in progress.over(extracted, "Extracting features", sum(map(len, uncached.values()))):
            pass

    def _batches(self, tiles_of: dict[ImageRef, list[Tile]]) -> Iterator[list[tuple[_Pixels, Tile]]]:
        """Batches of tiles of one shape. They are made as they are wanted, so that few decoded images are held."""
        by_grid = defaultdict(list)
        for image_ref in tiles_of:
            by_grid[self.canvas.grid(image_ref.size_wh)].append(image_ref)

        def tiles_by_shape() -> Iterator[tuple[_Pixels, Tile]]:
            for image_ref in chain.from_iterable(by_grid.values()):
                pixels = _Pixels(image_ref, self.canvas)
                for tile in sorted(tiles_of[image_ref], key=lambda tile: tile.grid_wh):
                    yield pixels, tile

        for _, alike in groupby(tiles_by_shape(), key=lambda item: item[1].grid_wh):
            while batch := list(islice(alike, hardware.batch_size())):
                yield batch

    def _cache_key(self, image_ref: ImageRef, tile: Tile) -> str:
        side = self.canvas.side_for(image_ref.size_wh)
        part = "" if side == self.canvas.side else "-" + "-".join(map(str, tile.outer))
        backbones = self.spec.cache_key(hardware.precision())
        return f"{image_ref.digest}-{side}{part}-{self.projection.digest[:24]}-{backbones}"


def _fit_projection(
    spec: BackboneSpec, canvas: Canvas, image_refs: Sequence[ImageRef], cache: DiskCache, progress: Progress
) -> Projection:
    # The sample depends on the images' content alone, so that cached features outlast any edit to the labels.
    sample = sorted(image_refs, key=lambda image_ref: image_ref.digest)[:PROJECTION_IMAGES]

    def middle_tile_maps(image_ref: ImageRef) -> RawMaps:
        tiles = canvas.tiles(image_ref.size_wh)
        tile = tiles[len(tiles) // 2]
        return networks.raw_maps(spec, [_Pixels(image_ref, canvas).of(tile)], tile.grid_wh)[0]

    def compute() -> dict[str, Array]:
        return Projection.fit(spec, map(middle_tile_maps, progress.over(sample, "Sampling features"))).weights

    digests = [image_ref.digest for image_ref in sample]
    resolution = canvas if canvas.min_scale else canvas.side
    return Projection(cache.get(digest_of(digests, resolution, spec.cache_key(hardware.precision())), compute))


def _inner_part(maps: Maps, tile: Tile) -> Maps:
    inner = {}
    for level, values in maps.items():
        per_cell = values.shape[1] // tile.grid_wh[0]
        x1, y1, x2, y2 = (np.array(tile.inner) - np.tile(tile.outer[:2], 2)) * per_cell
        inner[level] = values[y1:y2, x1:x2]
    return inner


def _joined(parts: Sequence[Maps], axis: int) -> Maps:
    return {level: np.concatenate([part[level] for part in parts], axis=axis) for level in LEVELS}
