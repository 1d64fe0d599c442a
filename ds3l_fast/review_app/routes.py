"""The HTTP routes: static files, thumbnails, and a JSON API over a `ReviewSession`."""

import json
import mimetypes
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

from anyio import CapacityLimiter, to_thread
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from ds3l_fast.review_app.auth import AuthMiddleware
from ds3l_fast.review_app.handlers import HANDLERS, Handler, RequestDeduplicator
from ds3l_fast.review_app.lists import JsonObject
from ds3l_fast.review_app.session import ReviewSession
from ds3l_fast.standalone.errors import Ds3lError, InputError, summarize_error

STATIC_DIRECTORY = Path(__file__).with_name("static")
# StaticFiles takes media types from the system, and Windows may map .js to text/plain, which browsers refuse to run.
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
THUMBNAIL_SIZES = {"small": 256, "large": 1600}  # pixels
THUMBNAIL_THREAD_COUNT = 4  # limited separately, so that an API request never queues behind thumbnails


def build_app(session: ReviewSession, token: str) -> ASGIApp:
    """Return an app that serves `session` under `/<token>/`. Every route is behind `AuthMiddleware`."""
    thumbnail_limiter, deduplicator = CapacityLimiter(THUMBNAIL_THREAD_COUNT), RequestDeduplicator()

    async def get_thumbnail(request: Request) -> Response:
        try:
            row, max_size = request.path_params["row"], THUMBNAIL_SIZES[request.path_params["size"]]
            jpeg = await to_thread.run_sync(session.get_thumbnail, row, max_size, limiter=thumbnail_limiter)
        except (KeyError, InputError):
            return Response(status_code=404)
        return Response(jpeg, media_type="image/jpeg", headers={"Cache-Control": "private, max-age=3600"})

    def make_api_route(name: str, handler: Handler) -> Route:
        endpoint = _make_endpoint(partial(deduplicator.run_once, partial(handler, session)))
        return Route(f"/api/{name}", endpoint, methods=["POST"])

    routes = [
        Route("/thumbnails/{size}/{row:int}", get_thumbnail),
        *(make_api_route(name, handler) for name, handler in HANDLERS.items()),
        build_static_route(),
    ]
    return AuthMiddleware(Starlette(routes=[Mount(f"/{token}", routes=routes)]), token)


def build_static_route() -> Mount:
    for suffix, media_type in MEDIA_TYPES.items():
        mimetypes.add_type(media_type, suffix)
    # Some installers symlink package files. A request path still cannot leave the directory.
    return Mount("/", StaticFiles(directory=STATIC_DIRECTORY, html=True, follow_symlink=True))


def _make_endpoint(handler: Callable[[JsonObject], Any]) -> Callable[[Request], Awaitable[Response]]:
    async def handle_request(request: Request) -> Response:
        try:
            result, status_code = await to_thread.run_sync(handler, _parse_body(await request.body())), 200
        except Exception as error:  # the page displays every error
            message = (
                str(error) if isinstance(error, Ds3lError) else f"{type(error).__name__}: {summarize_error(error)}"
            )
            result, status_code = {"error": message}, 400 if isinstance(error, InputError) else 500
        # Unlike JSONResponse, json.dumps escapes to ASCII, so it can encode a file name that is not UTF-8.
        return Response(json.dumps(result), status_code, media_type="application/json")

    return handle_request


def _parse_body(body: bytes) -> JsonObject:
    try:
        value = json.loads(body)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise InputError("The request body must be a JSON object.")
    return value
