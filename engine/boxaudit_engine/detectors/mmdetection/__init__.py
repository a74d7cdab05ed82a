"""A user's MMDetection Faster or Cascade R-CNN, with the labels injected as the paper does it."""
