"""Datasets with known errors, and measuring how well they are found."""
