"""What a request to a Determined master can raise."""

from determined_lite._internal.backends.master.errors import (
    APIException as APIException,
    BadRequestException as BadRequestException,
    BadResponseException as BadResponseException,
    ForbiddenException as ForbiddenException,
    MasterNotFoundException as MasterNotFoundException,
    NotFoundException as NotFoundException,
    UnauthenticatedException as UnauthenticatedException,
)
