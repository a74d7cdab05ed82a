"""Edits to JSON, XML and lines of text that leave every other byte as it was. They know no label format."""
