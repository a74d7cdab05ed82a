"""Records, file formats and rules: everything that needs no model."""
