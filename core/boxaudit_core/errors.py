"""Every exception that boxaudit raises on purpose. Each message names the cause."""


class BoxauditError(Exception):
    """The base of all of boxaudit's errors: a problem that the user can fix."""


class DatasetError(BoxauditError):
    """The dataset as a whole cannot be read or fitted on."""


class ImageError(BoxauditError):
    """One image cannot be decoded."""


class ModelError(BoxauditError):
    """A model cannot be loaded."""


class ServiceError(BoxauditError):
    """A service cannot be started or reached, or has refused a request.

    Attributes:
        status: The HTTP status of the refusal, or None if there is none.
    """

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class ModelChanged(ServiceError):
    """The service's model was replaced in the middle of an audit."""
