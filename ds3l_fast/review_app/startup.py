"""Serves the page, and the progress of reading, while the session is being created."""

from collections.abc import Callable

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ds3l_fast.review_app.auth import AuthMiddleware
from ds3l_fast.review_app.lists import JsonObject
from ds3l_fast.review_app.routes import build_app, build_static_route
from ds3l_fast.review_app.session import ReviewSession


class StartupApp:
    """An ASGI app under `/<token>/` that has only the static files and `api/state` until `attach_session`."""

    def __init__(self, token: str, title: str, get_progress: Callable[[], JsonObject | None]) -> None:
        async def get_state(_: Request) -> JSONResponse:
            progress, printable_title = get_progress(), title.encode(errors="replace").decode()
            return JSONResponse(
                {"is_ready": False, "title": printable_title, "progress": progress, "error_message": ""}
            )

        self.token = token
        routes = [Route("/api/state", get_state, methods=["POST"]), build_static_route()]
        self._app: ASGIApp = AuthMiddleware(Starlette(routes=[Mount(f"/{token}", routes=routes)]), token)

    def attach_session(self, session: ReviewSession) -> None:
        self._app = build_app(session, self.token)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)
