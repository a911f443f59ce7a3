"""The errors that a request to the master can raise. They have Determined's names."""

from determined_lite import errors


class BadRequestException(errors.Error):
    """A request to the master failed."""

    def __init__(self, message: str = "") -> None:
        super().__init__(message)
        self.message = message


class BadResponseException(BadRequestException):
    """A server answered at the master's address, but its reply is not a master's."""


class MasterNotFoundException(BadRequestException):
    """The master cannot be reached, or its certificate is not trusted."""


class UnauthenticatedException(BadRequestException):
    """The master refused the task's token (401)."""


class ForbiddenException(BadRequestException):
    """The task's owner may not do this (403)."""


class APIException(BadRequestException):
    """The master answered with another error, whose HTTP status is `status_code`."""

    def __init__(self, message: str = "", status_code: int = 500) -> None:
        super().__init__(message)
        self.status_code = status_code


class NotFoundException(APIException):
    """The master does not know the thing asked for (404)."""

    def __init__(self, message: str = "", status_code: int = 404) -> None:
        super().__init__(message, status_code)
