"""Every exception that boxaudit raises on purpose. Each message names the cause."""


class BoxauditError(Exception):
    """Something the user can put right."""


class DatasetError(BoxauditError):
    """The dataset as a whole cannot be read or fitted on."""


class ImageError(BoxauditError):
    """One image cannot be decoded."""


class ModelError(BoxauditError):
    """A model cannot be loaded."""


class ServiceError(BoxauditError):
    """A service cannot be started or reached, or has refused a request."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class ModelChanged(ServiceError):
    """A service was given another model while it was being asked about a dataset."""
