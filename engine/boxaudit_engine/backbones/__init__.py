"""The frozen, pretrained networks that turn an image into feature maps, and where they run."""
