import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps
from torchvision import ops

from boxaudit_core import geometry
from boxaudit_core.noise import recipes

corner = st.floats(0, 100)
side = st.floats(1, 60)
boxes = st.lists(st.tuples(corner, corner, side, side).map(geometry.from_xywh), max_size=12).map(geometry.stack)


@given(boxes, boxes)
def test_iou_agrees_with_torchvision(a, b):
    assert geometry.iou(a, b) == pytest.approx(ops.box_iou(torch.from_numpy(a), torch.from_numpy(b)).numpy())


@given(st.integers(0, 300), st.integers(0, 99))
def test_nms_agrees_with_torchvision(count, seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 100, (count, 2))
    priority = rng.random(count)
    xyxy = np.hstack([corners, corners + rng.uniform(10, 60, (count, 2))])
    expected = ops.nms(torch.from_numpy(xyxy), torch.from_numpy(priority), 0.437)
    assert geometry.nms(xyxy, priority, 0.437).tolist() == expected.tolist()


def test_match_once_gives_a_column_to_its_best_row():
    overlap = np.array([[0.6, 0.55], [0.9, 0.0], [0.7, 0.1]])
    assert geometry.greedy_match(overlap, 0.5).tolist() == [1, 0, -1]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_box_follows_its_pixels_through_each_exif_orientation(orientation):
    image = Image.new("L", (60, 40))
    image.paste(255, (5, 10, 25, 18))
    image.getexif()[ExifTags.Base.Orientation] = orientation
    assert geometry.oriented((5, 10, 25, 18), (60, 40), orientation) == ImageOps.exif_transpose(image).getbbox()


@given(boxes, st.sampled_from(list(recipes.TYPE_OF)), st.integers(0, 99))
def test_each_recipe_plants_what_it_says(xyxy, recipe, seed):
    rng = np.random.default_rng(seed)
    classes = rng.integers(2, size=len(xyxy))
    population = recipes.Population(
        normalised_xyxy=np.array([[0.8, 0.8, 0.9, 0.9]]), classes=np.array([1]), lookalikes=np.ones((3, 3))
    )
    planted = recipes.plant(xyxy, classes, (200, 200), {recipe: 0.5}, population, rng)
    wrong = planted.recipes != ""
    overlap = geometry.paired_iou(planted.xyxy, xyxy[planted.source])
    same_class = planted.classes == classes[planted.source]

    assert (overlap[~wrong] > 0.999).all() and same_class[~wrong].all()
    assert not set(planted.dropped) & set(planted.source)
    extra = {"spawn": 1, "double": 1, "merge": -1}.get(recipe, 0) * wrong.sum()
    assert len(planted.xyxy) == len(xyxy) - len(planted.dropped) + extra
    if recipes.TYPE_OF[recipe] == "wrong_class":
        assert not same_class[wrong].any()
    if recipes.TYPE_OF[recipe] == "misplaced":
        assert (overlap[wrong] <= 0.7001).all() and (overlap[wrong] >= (0.2 if recipe == "merge" else 0.4)).all()
    if recipe == "spawn":
        assert (geometry.iou(planted.xyxy[wrong], xyxy) < 0.3).all()
