"""Confidence intervals, error rates by slice, agreement, ranking metrics and stratified splits."""
