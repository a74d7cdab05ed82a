"""From a dataset to a model, and from its answers to a report."""
