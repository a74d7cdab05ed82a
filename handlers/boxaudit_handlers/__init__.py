"""TorchServe: the handler, the archive that carries a model to it, and starting it."""
