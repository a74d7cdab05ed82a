"""Detectors, the methods that rank labels on their evidence, and fitting."""
