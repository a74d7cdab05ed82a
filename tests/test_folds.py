import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from boxaudit.experiments import demo
from boxaudit_core.duplicates import fingerprints, similarity
from boxaudit_core.duplicates.index import DuplicateIndex
from boxaudit_core.errors import DatasetError
from boxaudit_core.formats import read_dataset
from boxaudit_core.records import Query
from boxaudit_core.runtime import hashing
from boxaudit_engine.cache import DiskCache
from boxaudit_engine.detectors.fitted import training
from boxaudit_engine.detectors.fitted.features import FeatureExtractor
from boxaudit_engine.detectors.fitted.network import Head
from boxaudit_engine.inspector import Inspector
from boxaudit_engine.model import fitting, folds


def scene(seed):
    pixels = np.random.default_rng(seed).integers(256, size=(16, 16, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((240, 180), Image.Resampling.BICUBIC)


def jpeg(image, quality=85):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def surface(seed):
    """Different specks on the same shading, like photographs of one kind of steel."""
    shading = Image.radial_gradient("L").resize((240, 180)).convert("RGB")
    return Image.blend(shading, scene(seed), 0.15)


@pytest.mark.parametrize(
    ("first", "second", "linked"),
    [
        (("a.jpg", scene(0)), ("b.jpg", scene(0).resize((100, 100))), True),
        (("a.jpg", scene(0)), ("b.jpg", scene(0).transpose(Image.Transpose.TRANSVERSE)), True),
        (("train/a_jpg.rf.12ab.jpg", scene(0)), ("test/a_jpg.rf.34cd.jpg", scene(1)), True),
        (("train/X_MOV-0_jpg.rf.12.jpg", scene(0)), ("test/X_MOV-5_jpg.rf.34.jpg", scene(1)), True),
        (("walk/frame_001.jpg", scene(0)), ("walk/frame_090.jpg", scene(1)), True),
        (("s_11.jpg", scene(0)), ("s_12.jpg", Image.blend(scene(0), scene(1), 0.62)), True),
        (("s_11.jpg", scene(0)), ("s_50.jpg", Image.blend(scene(0), scene(1), 0.62)), False),
        (("walk/frame_001.jpg", scene(0)), ("run/frame_001.jpg", scene(1)), False),
        (("IMG_01.jpg", scene(0)), ("IMG_02.jpg", scene(1)), False),
        (("steel_1.jpg", surface(0)), ("steel_2.jpg", surface(1)), False),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else None,
)
def test_near_duplicates_come_from_names_and_content(first, second, linked):
    prints = [fingerprints.fingerprint(name, jpeg(image)) for name, image in (first, second)]
    assert DuplicateIndex(prints).groups().tolist() == [0, 0 if linked else 1]


def test_a_pattern_groups_by_what_it_captures():
    prints = [
        fingerprints.fingerprint(name, jpeg(scene(i))) for i, name in enumerate(["p1-a.jpg", "p2-a.jpg", "p1-b.jpg"])
    ]
    assert DuplicateIndex(prints, r"p(\d+)-.").groups().tolist() == [0, 1, 0]


@given(st.lists(st.integers(1, 5), min_size=6, max_size=12), st.integers(0, 99))
def test_a_group_stays_in_one_fold_and_every_fold_gets_images(sizes, seed):
    rng = np.random.default_rng(seed)
    videos = np.repeat(np.arange(len(sizes)), sizes)
    prints = [
        fingerprints.Fingerprint(
            f"v{video}.mp4_{i}.jpg", f"{i:x}", rng.integers(256, size=(similarity.THUMBNAIL_SIDE,) * 2)
        )
        for i, video in enumerate(videos)
    ]
    assigned, _ = folds.assign(prints, rng.integers(3, size=(len(prints), 2)), None, seed)
    assert all(len(set(assigned.of_image[videos == video])) == 1 for video in videos)
    assert set(assigned.of_image) == set(range(folds.FOLDS))


def test_one_long_video_is_cut_into_stretches_with_a_warning():
    prints = [fingerprints.fingerprint(f"frame_{i}.jpg", jpeg(scene(i))) for i in range(12)]
    assigned, warnings = folds.assign(prints, np.ones((12, 1)), None, 0)
    assert np.flatnonzero(np.diff(assigned.of_image)).tolist() == [3, 7] and "one scene" in warnings[0]


def test_copies_of_one_image_are_refused():
    prints = [fingerprints.fingerprint(f"{i}.jpg", jpeg(scene(0), 60 + i)) for i in range(12)]
    with pytest.raises(DatasetError, match="copies of each other"):
        folds.assign(prints, np.ones((12, 1)), None, 0)


def test_a_bounded_sample_keeps_rare_classes():
    counts = np.zeros((1000, 2))
    counts[:, 0] = 5
    counts[990:, 1] = 1
    sample = fitting.bounded_sample(counts, 50, seed=0)
    assert len(sample) == 50 and set(range(990, 1000)) <= set(sample)


def test_no_image_is_judged_by_a_head_that_trained_on_it_or_on_a_near_duplicate(tmp_path, monkeypatch):
    """Watches which features each head is really given, in training and then in inspection."""
    demo.make_dataset(tmp_path, 24, seed=0)
    coco = json.loads((tmp_path / "labels.json").read_text())
    family = {image["file_name"]: image["id"] for image in coco["images"]}
    for image in coco["images"][:6]:
        name = f"images/other-{'uvwxyz'[image['id']]}.jpg"
        source = tmp_path / image["file_name"]
        if image["id"] % 2:
            shutil.copyfile(source, tmp_path / name)
        else:
            Image.open(source).save(tmp_path / name, quality=50)
        family[name] = image["id"]
        coco["images"].append(image | {"id": name, "file_name": name})
        coco["annotations"] += [a | {"image_id": name} for a in coco["annotations"] if a["image_id"] == image["id"]]
    (tmp_path / "labels.json").write_text(json.dumps(coco))
    dataset = read_dataset(tmp_path)
    family_of = {hashing.digest(sample.path.read_bytes()): family[sample.name] for sample in dataset.samples}

    calls = []
    real_maps = FeatureExtractor._tile_maps
    real_first_stage = Head.first_stage

    def maps_marked_with_family(self, pixels, tile):
        real = real_maps(self, pixels, tile)
        return real | {"family": np.full(real["coarse"].shape[:2], family_of[pixels.image_ref.digest])}

    def watched_first_stage(self, maps, **options):
        result = real_first_stage(self, maps, **options)
        calls.append((id(self), maps["family"].item(0), result.objectness_logits.requires_grad))
        return result

    monkeypatch.setattr(FeatureExtractor, "_tile_maps", maps_marked_with_family)
    monkeypatch.setattr(Head, "first_stage", watched_first_stage)
    monkeypatch.setattr(training, "MIN_STEPS", 200)
    model = fitting.fit(dataset)
    trained = {(head, image) for head, image, learning in calls if learning}
    assert len(trained) == 24 * (folds.FOLDS - 1)

    calls.clear()
    inspector = Inspector(model)
    for sample in dataset.samples:
        inspector.inspect(Query(sample.path.read_bytes(), sample.labels, sample.name))
    for sample in dataset.samples[:12]:
        unseen = jpeg(Image.open(sample.path).resize((200, 200)), 70)
        family_of[hashing.digest(unseen)] = family[sample.name]
        inspector.inspect(Query(unseen, (), "upload.jpg"))
    judged = {(head, image) for head, image, _ in calls}
    assert len(judged) == 24 and not judged & trained


def test_a_saved_model_remembers_its_folds(inspector, queries):
    originals = [inspector.inspect(query).fold for query in queries[:9]]
    copies = [replace(q, name="", image=jpeg(Image.open(io.BytesIO(q.image)), 60)) for q in queries[:9]]
    assert [inspector.inspect(copy).fold for copy in copies] == originals and len(set(originals)) > 1


def test_the_cache_stays_within_its_limit_and_heals(tmp_path):
    cache = DiskCache(tmp_path, max_bytes=20_000)
    for key in range(60):
        cache.get(str(key), lambda key=key: {"x": np.full(100, key)})
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 20_000
    assert cache.get("59", pytest.fail)["x"][0] == 59
    (tmp_path / "59.safetensors").write_bytes(b"torn")
    assert cache.get("59", lambda: {"x": np.ones(1)})["x"][0] == 1


def test_hashing_finds_the_copies_that_comparing_all_pairs_does(monkeypatch):
    rng = np.random.default_rng(0)
    originals = rng.integers(40, 200, (600, similarity.THUMBNAIL_SIDE, similarity.THUMBNAIL_SIDE))
    copies = np.rot90(originals[:200], 1, (1, 2)) + rng.integers(-25, 25, (200, *originals.shape[1:]))
    prints = [fingerprints.Fingerprint(f"{n}x", str(n), one) for n, one in enumerate([*originals, *copies])]
    exact = DuplicateIndex(prints).groups().tolist()
    monkeypatch.setattr(similarity, "ALL_PAIRS_UP_TO", 0)
    assert DuplicateIndex(prints).groups().tolist() == exact == [*range(600), *range(200)]
