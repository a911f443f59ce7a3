"""Puts the page and its interface together, and serves them on loopback."""

import errno
import pathlib
import secrets
import socket
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles

from determined_lite import errors
from determined_lite._internal.query.watching.watcher import RunWatcher
from determined_lite._internal.ui import api
from determined_lite._internal.ui.access import Access
from determined_lite._internal.util.secrets import mask_text

_STATIC = pathlib.Path(__file__).with_name("static")
_LOOPBACK = "127.0.0.1"
_USUAL_PORTS = range(8642, 8742)
_PAGES = ("/", "/runs/{run:path}", "/compare", "/searches", "/search")
_STATUSES: dict[type[Exception], int] = {
    errors.RunNotFound: 404,
    errors.CheckpointNotFound: 404,
    errors.StorageError: 503,
    errors.Error: 409,
    ValueError: 400,
}


def make_app(watcher: RunWatcher, token: str, *, read_only: bool) -> Access:
    app = FastAPI(openapi_url=None)
    routers = [
        api.table_routes(watcher, read_only=read_only),
        api.run_routes(watcher),
        api.chart_routes(watcher),
    ]
    for router in routers if read_only else [*routers, api.action_routes(watcher)]:
        app.include_router(router, prefix="/api")
    for path in _PAGES:
        app.add_route(path, lambda _: FileResponse(_STATIC / "index.html"))
    app.mount("/assets", StaticFiles(directory=_STATIC / "assets"))
    for kind in _STATUSES:
        app.add_exception_handler(kind, _explain)
    return Access(app, token)


def _explain(_: Request, error: Exception) -> Response:
    status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
    return PlainTextResponse(mask_text(str(error)).encode(errors="backslashreplace"), status)


def _listen(port: int | None) -> socket.socket:
    for candidate in (*_USUAL_PORTS, 0) if port is None else (port,):
        try:
            return socket.create_server((_LOOPBACK, candidate))
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise
    raise errors.Error(f"Port {port} is in use, or is not open to you. Choose another --port.")


def serve(watcher: RunWatcher, port: int | None, *, read_only: bool, announce: Callable[[str], None]) -> None:
    """Give `announce` the link, and serve until a signal ends it."""
    token = secrets.token_urlsafe(24)
    config = uvicorn.Config(
        make_app(watcher, token, read_only=read_only),
        lifespan="off",
        ws="none",
        log_level="error",  # The access log would show the token.
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=1,
    )
    with _listen(port) as listener:
        announce(f"http://{_LOOPBACK}:{listener.getsockname()[1]}/?token={token}")
        uvicorn.Server(config).run([listener])
