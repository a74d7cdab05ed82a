"""Edits to JSON and XML text that leave every other byte as it was."""
