"""Trains configs/glyph_cascade.py with MMDetection's own runner, from ImageNet weights, for one epoch."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from boxaudit_engine.backbones.hardware import reduced_precision
from boxaudit_engine.backbones.spec import RESNET_18
from boxaudit_engine.detectors.mmdetection.compatibility import prepare

BATCH_SIZE = 2
LEARNING_RATE = 8e-4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path, help="a COCO file")
    parser.add_argument("images", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    train(options.labels, options.images, options.out)


def train(labels: Path, images: Path, out: Path) -> None:
    """Write config.py and the checkpoint epoch_1.pth into `out`."""
    # MMDetection can be imported only after this.
    prepare()
    from mmengine import Config
    from mmengine.runner import Runner

    coco = json.loads(labels.read_bytes())
    classes = [category["name"] for category in coco["categories"]]
    out.mkdir(parents=True, exist_ok=True)

    config = Config.fromfile(Path(__file__).with_name("configs") / "glyph_cascade.py")
    for head in config.model.roi_head.bbox_head:
        head["num_classes"] = len(classes)
    config.model.backbone.init_cfg = {"type": "Pretrained", "checkpoint": str(save_imagenet_weights(out))}
    config.update(
        work_dir=str(out),
        default_scope="mmdet",
        randomness={"seed": 0},
        train_cfg={"type": "EpochBasedTrainLoop", "max_epochs": 1},
        train_dataloader=dataloader_config(labels, images, classes),
        optim_wrapper=optimiser_config(),
        param_scheduler=schedule_config(steps=len(coco["images"]) // BATCH_SIZE),
        default_hooks={"checkpoint": {"type": "CheckpointHook", "interval": 1}},
    )
    config.dump(out / "config.py")

    runner = Runner.from_cfg(config)
    extract_features_in_half_precision(runner.model)
    runner.train()


def save_imagenet_weights(out: Path) -> Path:
    """MMDetection wants a .pth file, and the hub has safetensors."""
    weights = load_file(hf_hub_download(RESNET_18.repository, "model.safetensors", revision=RESNET_18.revision))
    torch.save(weights, out / "imagenet.pth")
    return out / "imagenet.pth"


def dataloader_config(labels: Path, images: Path, classes: list[str]) -> dict[str, Any]:
    dataset = {
        "type": "CocoDataset",
        "ann_file": str(labels),
        "data_prefix": {"img": str(images)},
        "metainfo": {"classes": classes},
        "pipeline": [{"type": name} for name in ("LoadImageFromFile", "LoadAnnotations", "PackDetInputs")],
    }
    return {"batch_size": BATCH_SIZE, "sampler": {"type": "DefaultSampler"}, "dataset": dataset}


def optimiser_config() -> dict[str, Any]:
    return {
        "optimizer": {"type": "AdamW", "lr": LEARNING_RATE, "betas": (0.9, 0.98), "weight_decay": 0.05, "fused": True},
        "paramwise_cfg": {"custom_keys": {"backbone": {"lr_mult": 0.6}}},
        "clip_grad": {"max_norm": 10},
    }


def schedule_config(steps: int) -> list[dict[str, Any]]:
    """A short warm-up, then a linear decay over the last three quarters of the steps."""
    linear = {"type": "LinearLR", "by_epoch": False}
    warm_up = linear | {"start_factor": 0.02, "end": max(steps // 40, 2)}
    decay = linear | {"start_factor": 1, "end_factor": 0.01, "begin": steps // 4, "end": steps}
    return [warm_up, decay]


def extract_features_in_half_precision(model: torch.nn.Module) -> None:
    """Speed up the backbone and the neck. The heads and the losses stay in fp32."""
    model.to(memory_format=torch.channels_last)
    extract_feat = model.extract_feat

    def in_half_precision(images: torch.Tensor) -> list[torch.Tensor]:
        with reduced_precision():
            return [level.float() for level in extract_feat(images.contiguous(memory_format=torch.channels_last))]

    model.extract_feat = in_half_precision


if __name__ == "__main__":
    main()
