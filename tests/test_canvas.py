import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from boxaudit_core.runtime.progress import QUIET
from boxaudit_engine.backbones import networks
from boxaudit_engine.backbones.canvas import CELL, TILE_MARGIN, Canvas
from boxaudit_engine.backbones.spec import DEFAULT
from boxaudit_engine.cache import DiskCache
from boxaudit_engine.detectors.fitted.features import FeatureExtractor
from boxaudit_engine.evidence import ImageRef


@pytest.mark.parametrize(
    ("object_px", "image_px", "canvas"),
    [
        (90, 500, Canvas(16)),
        (36, 600, Canvas(32)),
        (12, 500, Canvas(32)),
        (64, 2000, Canvas(32, min_scale=0.5)),
        (25, 4000, Canvas(32, min_scale=1.0)),
    ],
)
def test_small_objects_in_large_images_keep_their_resolution(object_px, image_px, canvas):
    assert Canvas.choose(np.full(9, object_px), np.full(9, image_px)) == canvas


@given(st.integers(1, 9000), st.integers(1, 9000), st.sampled_from([0, 0.3, 1]))
def test_tiles_cover_the_canvas_once_and_overlap_at_every_seam(width, height, min_scale):
    canvas = Canvas(32, min_scale)
    grid_w, grid_h = canvas.grid((width, height))
    covered = np.zeros((grid_h, grid_w), dtype=int)
    for tile in canvas.tiles((width, height)):
        x1, y1, x2, y2 = tile.inner
        covered[y1:y2, x1:x2] += 1
        grown = np.add(tile.inner, [-TILE_MARGIN, -TILE_MARGIN, TILE_MARGIN, TILE_MARGIN])
        assert tile.outer == tuple(grown.clip(0, [grid_w, grid_h] * 2))
        assert np.prod(tile.grid_wh) <= DEFAULT.tile_cells
    assert (covered == 1).all()


def test_the_maps_of_a_tiled_image_show_each_thing_where_it_is(tmp_path):
    def image_ref(name, spot):
        image = Image.new("RGB", (1000, 600), "grey")
        if spot:
            image.paste("red", spot)
        image.save(tmp_path / name)
        return ImageRef(name, tmp_path / name, name, image.size)

    # The second spot lies across a seam.
    spots = [(800, 64, 832, 96), (304, 272, 336, 304)]
    blank, *marked = image_ref("blank.png", None), *(image_ref(f"{n}.png", spot) for n, spot in enumerate(spots))
    canvas = Canvas(32, min_scale=1.0)
    extractor = FeatureExtractor.fit(DEFAULT, canvas, [blank, *marked], DiskCache(tmp_path / "cache"), QUIET)
    uncached = FeatureExtractor(DEFAULT, canvas, extractor.projection, None)

    assert len(canvas.tiles(blank.size_wh)) == 6
    for reference, spot in zip(marked, spots, strict=True):
        maps = extractor.maps(reference)
        np.testing.assert_equal(maps, uncached.maps(reference))
        change = np.abs(maps["fine"].astype(float) - extractor.maps(blank)["fine"]).sum(2)
        rows, columns = np.nonzero(change > change.max() / 2)
        centre = np.array([columns.mean(), rows.mean()]) * CELL / 4 / canvas.scale(reference.size_wh)[:2]
        assert centre == pytest.approx(np.reshape(spot, (2, 2)).mean(0), abs=CELL * 0.75)


def test_the_large_canvas_of_a_stored_model_is_put_back_in_place():
    image = Image.new("RGB", (800, 560), "grey")
    image.paste("red", (640, 64, 720, 144))
    semantic = networks.raw_maps(DEFAULT, [image], (50, 35))[0]["coarse"][..., :768]
    whole = networks.raw_maps(DEFAULT, [image.crop((400, 0, 800, 272))], (25, 17))[0]["coarse"][..., :768]
    assert semantic.shape[:2] == (35, 50)
    assert (semantic[:17, 25:] - whole).abs().mean() < 0.1 * (semantic[:17, :25] - whole).abs().mean()
