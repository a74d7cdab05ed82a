"""The paper's model: MMDetection's Cascade R-CNN with a Swin-T backbone, at 1000 x 600."""

_base_ = "mmdet::_base_/models/cascade-rcnn_r50_fpn.py"

model = {
    "backbone": {"_delete_": True, "type": "SwinTransformer", "embed_dims": 96, "depths": [2, 2, 6, 2]},
    "neck": {"in_channels": [96, 192, 384, 768]},
}
test_pipeline = [
    {"type": "LoadImageFromFile"},
    {"type": "Resize", "scale": (1000, 600), "keep_ratio": True},
    {"type": "PackDetInputs"},
]
