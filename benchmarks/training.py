"""Trains configs/glyph_cascade.py with MMDetection's own runner, from ImageNet weights, for one epoch."""

import argparse
import json
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from boxaudit_engine.backbones.features import RESNET
from boxaudit_engine.backbones.hardware import reduced_precision
from boxaudit_engine.detectors.mmdetection.compatibility import prepare

BATCH, RATE = 2, 8e-4


def train(labels: Path, images: Path, out: Path) -> None:
    """Writes config.py and the checkpoint epoch_1.pth into `out`."""
    prepare()
    from mmengine import Config
    from mmengine.runner import Runner

    coco = json.loads(labels.read_bytes())
    classes, steps = [category["name"] for category in coco["categories"]], len(coco["images"]) // BATCH
    config = Config.fromfile(Path(__file__).with_name("configs") / "glyph_cascade.py")
    for head in config.model.roi_head.bbox_head:
        head["num_classes"] = len(classes)
    dataset = {
        "type": "CocoDataset",
        "ann_file": str(labels),
        "data_prefix": {"img": str(images)},
        "metainfo": {"classes": classes},
        "pipeline": [{"type": name} for name in ("LoadImageFromFile", "LoadAnnotations", "PackDetInputs")],
    }
    config.update(
        work_dir=str(out),
        default_scope="mmdet",
        randomness={"seed": 0},
        train_cfg={"type": "EpochBasedTrainLoop", "max_epochs": 1},
        train_dataloader={"batch_size": BATCH, "sampler": {"type": "DefaultSampler"}, "dataset": dataset},
        optim_wrapper={
            "optimizer": {"type": "AdamW", "lr": RATE, "betas": (0.9, 0.98), "weight_decay": 0.05, "fused": True},
            "paramwise_cfg": {"custom_keys": {"backbone": {"lr_mult": 0.6}}},
            "clip_grad": {"max_norm": 10},
        },
        param_scheduler=[
            {"type": "LinearLR", "start_factor": 0.02, "end": max(steps // 40, 2), "by_epoch": False},
            {
                "type": "LinearLR",
                "start_factor": 1,
                "end_factor": 0.01,
                "begin": steps // 4,
                "end": steps,
                "by_epoch": False,
            },
        ],
        default_hooks={"checkpoint": {"type": "CheckpointHook", "interval": 1}},
    )
    out.mkdir(parents=True, exist_ok=True)
    weights = load_file(hf_hub_download(RESNET[0], "model.safetensors", revision=RESNET[1]))
    torch.save(weights, out / "imagenet.pth")
    config.model.backbone.init_cfg = {"type": "Pretrained", "checkpoint": str(out / "imagenet.pth")}
    config.dump(out / "config.py")
    runner = Runner.from_cfg(config)
    runner.model.to(memory_format=torch.channels_last)
    extract = runner.model.extract_feat

    def in_half_precision(images: torch.Tensor) -> list[torch.Tensor]:
        with reduced_precision():
            return [level.float() for level in extract(images.contiguous(memory_format=torch.channels_last))]

    runner.model.extract_feat = in_half_precision
    runner.train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("labels", "images", "out"):
        parser.add_argument(name, type=Path)
    train(**vars(parser.parse_args()))
