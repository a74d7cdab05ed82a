"""Synthetic label errors."""
