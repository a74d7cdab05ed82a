"""MMDetection's Cascade R-CNN, small enough to train on one CPU core, with the stock assigners and losses."""

_base_ = "mmdet::_base_/models/cascade-rcnn_r50_fpn.py"

width = 48
strides = [4, 8, 16]
model = _base_.model
model.backbone.update(
    depth=18, num_stages=3, strides=(1, 2, 2), dilations=(1, 1, 1), out_indices=(0, 1, 2), init_cfg=None
)
model.neck.update(in_channels=[64, 128, 256], out_channels=width, num_outs=3, norm_cfg={"type": "GN", "num_groups": 8})
model.rpn_head.update(in_channels=width, feat_channels=width)
model.rpn_head.anchor_generator.update(scales=[3.5, 5], ratios=[0.9, 1.5, 4.0], strides=strides)
model.roi_head.bbox_roi_extractor.update(out_channels=width, featmap_strides=strides, finest_scale=16)
model.roi_head.bbox_roi_extractor.roi_layer.update(sampling_ratio=1, use_torchvision=True)
model.roi_head.bbox_head = [head | {"in_channels": width, "fc_out_channels": 192} for head in model.roi_head.bbox_head]
model.train_cfg.rpn_proposal.update(nms_pre=150, max_per_img=100)
model.train_cfg.rcnn = [
    stage | {"sampler": stage.sampler | {"num": 64, "pos_fraction": 0.5}} for stage in model.train_cfg.rcnn
]

test_pipeline = [
    {"type": "LoadImageFromFile"},
    {"type": "Resize", "scale": (320, 320), "keep_ratio": True},
    {"type": "PackDetInputs"},
]
