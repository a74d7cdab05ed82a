import subprocess
import sys

import numpy as np
import torch
from PIL import Image

from boxaudit_engine.backbones import networks, runtime
from boxaudit_engine.backbones.spec import DEFAULT, LEVELS


def test_openvino_on_single_images_agrees_with_torch_on_a_batch(monkeypatch):
    """A GPU runs batches through torch. Here that path runs on the CPU."""
    rng = np.random.default_rng(0)
    images = [Image.fromarray(rng.integers(256, size=(9, 9, 3), dtype=np.uint8)).resize((200, 90)) for _ in range(2)]
    converted = [networks.raw_maps(DEFAULT, [image], (11, 5))[0] for image in images]
    dino = runtime.through_torch(networks.DinoBackbone(DEFAULT))
    resnet = runtime.through_torch(networks.ResNetBackbone(DEFAULT))
    monkeypatch.setattr(networks, "load", lambda spec: (dino, resnet))
    for ours, theirs in zip(converted, networks.raw_maps(DEFAULT, images, (11, 5)), strict=True):
        for level in LEVELS:
            assert ours[level].shape == theirs[level].shape
            assert torch.cosine_similarity(ours[level].flatten(), theirs[level].flatten(), 0) > 0.998


WATCHED = """
import sys, numpy, torch
outward = ("socket.connect", "socket.getaddr", "urllib", "os.fork")
sys.addaudithook(lambda event, _: event.startswith(outward) and print(event))
from boxaudit_engine.backbones.runtime import frozen
class Double(torch.nn.Module):
    def __init__(self):
        print("made")
        super().__init__()
    def forward(self, pixels):
        return [pixels.float() * 2]
print(frozen("double", Double, (2, 2))(numpy.ones((1, 3, 5, 3), "uint8"))[0].sum().item())
print([name for name, module in sys.modules.items() if name.startswith("openvino_telemetry") and module])
"""


def test_a_network_is_converted_once_and_reports_to_nobody(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    command = [sys.executable, "-c", WATCHED]
    outputs = [subprocess.check_output(command, text=True, timeout=300).split() for _ in range(2)]
    assert outputs == [["made", "90.0", "[]"], ["90.0", "[]"]]
    assert not (tmp_path / "intel").exists()
