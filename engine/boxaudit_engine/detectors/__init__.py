"""Detectors turn an image into a `View`. Only this package imports torch."""
