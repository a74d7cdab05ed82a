"""A fitted model names the backbones that made its features, and is only ever run on those."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from boxaudit_core.errors import ModelError
from boxaudit_core.records import ClassQuality, ModelInfo
from boxaudit_engine.backbones import networks, spec
from boxaudit_engine.backbones.canvas import Canvas
from boxaudit_engine.backbones.projection import Projection
from boxaudit_engine.backbones.spec import FORMAT_1, LEVELS, HubWeights
from boxaudit_engine.detectors.fitted import detector
from boxaudit_engine.detectors.fitted.detector import FittedDetector
from boxaudit_engine.detectors.fitted.features import FeatureExtractor
from boxaudit_engine.detectors.fitted.network import Head
from boxaudit_engine.methods.calibrated.scorer import Scorer
from boxaudit_engine.model.folds import NO_FOLDS
from boxaudit_engine.model.model import Model

FORMAT_1_JSON = {
    "version": 1,
    "dinov2": {"repository": "facebook/dinov2-small", "revision": "ed25f3a31f01632728cabb09d1542f84ab7b0056"},
    "resnet": {"repository": "timm/resnet18.a1_in1k", "revision": "491b427b45c94c7fb0e78b5474cc919aff584bbf"},
    "dinov2_layers": [8, 12],
    "coarse_channels": 320,
    "middle_channels": 64,
    "fine_channels": 24,
    "tile_cells": 1200,
}
OTHER = replace(FORMAT_1, dinov2_layers=(6,), coarse_channels=48, middle_channels=32, fine_channels=8, tile_cells=100)


def untrained_detector(backbones):
    weights = {}
    for level, channels in backbones.channels.items():
        weights[f"{level}.matrix"] = np.zeros((backbones.raw_channels[level], channels), np.float32)
        weights[f"{level}.bias"] = np.zeros(channels, np.float32)
    extractor = FeatureExtractor(backbones, Canvas(16), projection=Projection(weights), cache=None)
    return FittedDetector(extractor, [Head(1, backbones.channels) for _ in range(3)])


def save_model(folder, backbones):
    """Save an untrained model, and return its model.json."""
    info = ModelInfo("fitted", (ClassQuality("cat", 0, None, True),), 3, 0, 0, (), calibrated=False)
    Model(info, untrained_detector(backbones), NO_FOLDS, Scorer.uncalibrated(1)).save(folder)
    return json.loads((folder / "model.json").read_text())


def load_with(folder, description):
    (folder / "model.json").write_text(json.dumps(description))
    return Model.load(folder)


def test_a_model_is_run_on_the_backbones_that_it_names(tmp_path, monkeypatch):
    description = save_model(tmp_path, OTHER)
    assert description["side"] == 16
    assert description["backbones"] == OTHER.to_json()

    loaded = []
    real_load = networks.load

    def watched_load(backbones):
        loaded.append(backbones)
        return real_load(backbones)

    monkeypatch.setattr(networks, "load", watched_load)
    Model.load(tmp_path).detector.warm_up()
    assert loaded == [OTHER]


def test_a_model_that_names_no_backbones_gets_those_of_format_1_whatever_the_default(tmp_path, monkeypatch):
    description = save_model(tmp_path, FORMAT_1)
    del description["backbones"]
    monkeypatch.setattr(spec, "DEFAULT", OTHER)
    monkeypatch.setattr(detector, "DEFAULT", OTHER)

    assert load_with(tmp_path, description).detector.settings()["backbones"] == FORMAT_1_JSON


def test_a_detector_is_rebuilt_from_its_own_settings_and_weights():
    original = untrained_detector(OTHER)
    rebuilt = FittedDetector.from_stored(original.settings(), original.weights(), ["cat"], None)

    assert rebuilt.settings() == original.settings()
    np.testing.assert_equal(rebuilt.weights(), original.weights())


@pytest.mark.parametrize(
    ("backbones", "message"),
    [
        ({"version": 2, "encoder": "new"}, "needs version 2 of the backbones.*Upgrade"),
        (FORMAT_1_JSON | {"dinov2": {"repository": "a/b", "revision": "c"}}, "needs a/b@c.*Upgrade"),
        (FORMAT_1_JSON | {"resnet": FORMAT_1_JSON["resnet"] | {"revision": "main"}}, "needs timm/.*@main"),
        (FORMAT_1_JSON | {"dinov2_layers": [8, 13]}, "needs layer 13"),
        (FORMAT_1_JSON | {"fine_channels": 65}, "needs 65 fine channels"),
        (None, "backbones is damaged"),
        ("dinov2", "backbones is damaged"),
        ({"version": 1}, "backbones is damaged.*dinov2"),
        (FORMAT_1_JSON | {"dinov2_layers": []}, "damaged.*dinov2_layers"),
        (FORMAT_1_JSON | {"tile_cells": 0}, "damaged.*tile_cells"),
        (FORMAT_1_JSON | {"coarse_channels": "320"}, "damaged.*coarse_channels"),
        (FORMAT_1_JSON | {"pooling": "max"}, "damaged.*pooling"),
        (FORMAT_1_JSON | {"dinov2_layers": [12]}, "damaged: its coarse projection"),
    ],
)
def test_backbones_that_are_unsupported_or_malformed_are_refused_at_load(tmp_path, backbones, message):
    description = save_model(tmp_path, FORMAT_1)
    with pytest.raises(ModelError, match=message):
        load_with(tmp_path, description | {"backbones": backbones})


def test_the_cache_key_is_stable_and_follows_every_field():
    changes = {
        "version": 2,
        "dinov2": HubWeights("a/b", "c"),
        "resnet": HubWeights("a/b", "c"),
        "dinov2_layers": (12,),
        "coarse_channels": 1,
        "middle_channels": 1,
        "fine_channels": 1,
        "tile_cells": 1,
    }
    assert changes.keys() == FORMAT_1.to_json().keys()
    keys = {replace(FORMAT_1, **{field: value}).cache_key("fp32") for field, value in changes.items()}
    keys |= {FORMAT_1.cache_key("fp32"), FORMAT_1.cache_key("bf16")}

    assert len(keys) == len(changes) + 2
    assert FORMAT_1.cache_key("fp32") == "978414c863d0"


def test_the_spec_knows_how_many_channels_the_networks_give():
    (maps,) = networks.raw_maps(spec.DEFAULT, [Image.new("RGB", (64, 48))], (4, 3))
    assert {level: maps[level].shape[2] for level in LEVELS} == spec.DEFAULT.raw_channels
