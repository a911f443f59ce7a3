"""What a request to a Determined master can raise."""

from determined_lite.backends.master._errors import (
    APIException,
    BadRequestException,
    BadResponseException,
    ForbiddenException,
    MasterNotFoundException,
    NotFoundException,
    UnauthenticatedException,
)

__all__ = [
    "APIException",
    "BadRequestException",
    "BadResponseException",
    "ForbiddenException",
    "MasterNotFoundException",
    "NotFoundException",
    "UnauthenticatedException",
]
