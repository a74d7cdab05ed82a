"""Annotation tools. Each is a thin adapter over one inspection, and talks only to the host that it was given."""
