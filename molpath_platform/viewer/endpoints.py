"""Adapt a handler to a route: validate its parameters, and report its errors as JSON."""

import logging
from collections.abc import Callable
from contextlib import nullcontext

import anyio
from pydantic import BaseModel, ValidationError
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from molpath_platform.errors import ConfigError, DamagedFileError, MolPathError
from molpath_platform.viewer.errors import ErrorCode, ViewerError
from molpath_platform.viewer.responses import build_error_response
from molpath_platform.viewer.security import API_PATH

MAX_BODY_BYTES = 4 << 20
_logger = logging.getLogger(__name__)


def build_route[T: BaseModel](
    method: str,
    name: str,
    parameter_type: type[T],
    handler: Callable[[T], Response],
    limiter: anyio.CapacityLimiter | None = None,
) -> Route:
    """Build a route of the API.

    Args:
        method: GET, whose parameters are the query string, or POST, whose are a JSON body.
        name: The path below the API's.
        parameter_type: Validates the parameters.
        handler: Answers a request, in a worker thread.
        limiter: Limits the concurrent calls of `handler`.
    """

    async def answer_request(request: Request) -> Response:
        try:
            if method == "POST":
                arguments = parameter_type.model_validate_json(await _read_body(request))
            else:
                arguments = parameter_type.model_validate(dict(request.query_params))
        except ValidationError as error:
            problem = error.errors()[0]
            message = f"{'.'.join(map(str, problem['loc'])) or name}: {problem['msg']}."
            return build_error_response(ViewerError(ErrorCode.BAD_REQUEST, message))
        except ViewerError as error:
            return build_error_response(error)
        try:
            async with limiter or nullcontext():
                # The page cancels the queued images that have left the screen.
                if limiter and await request.is_disconnected():
                    return Response(status_code=204)
                return await anyio.to_thread.run_sync(handler, arguments)
        except Exception as error:
            return build_error_response(_convert_error(error))

    return Route(f"{API_PATH}/{name}", answer_request, methods=[method])


async def _read_body(request: Request) -> bytearray:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise ViewerError(ErrorCode.BAD_REQUEST, f"The body exceeds {MAX_BODY_BYTES:,} bytes.")
    return body


def _convert_error(error: Exception) -> ViewerError:
    match error:
        case ViewerError():
            return error
        case DamagedFileError():
            return ViewerError(ErrorCode.DAMAGED, str(error))
        case ConfigError():
            return ViewerError(ErrorCode.BAD_REQUEST, str(error))
        case MolPathError():
            return ViewerError(ErrorCode.UNAVAILABLE, str(error))
        case OSError():
            return ViewerError(ErrorCode.INTERNAL, f"A file cannot be read or written: {error}")
    _logger.error("The viewer could not answer a request.", exc_info=error)
    return ViewerError(ErrorCode.INTERNAL, "An unexpected error occurred. See the server's output.")
