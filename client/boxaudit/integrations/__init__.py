"""Annotation tools. Each has a thin adapter, which talks only to the host that it was given."""
