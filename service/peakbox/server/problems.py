"""Error responses: RFC 9457 problem documents, or the error format of another protocol."""

from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from peakbox.errors import PeakboxError
from peakbox.server.logs import log

MEDIA_TYPE = "application/problem+json"
OPEN_INFERENCE_PREFIX, DEEPSTACK_PREFIX = "/v2", "/v1/vision/"
CLIENT_CLOSED_REQUEST = 499  # nginx's status code; used only in metrics and logs
_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str

    @classmethod
    def from_status(cls, status: int, detail: str) -> "Problem":
        return cls(title=HTTPStatus(status).phrase, status=status, detail=detail)

    @classmethod
    def from_error(cls, error: BaseException) -> "Problem":
        if isinstance(error, PeakboxError):
            return cls.from_status(error.status, str(error))
        log.error("request failed", exc_info=error)
        return cls.from_status(500, "Internal server error. See the server log for the cause.")

    def to_response(self, path: str, headers: dict[str, str] | None = None) -> Response:
        headers = _HEADERS_BY_STATUS.get(self.status, {}) | (headers or {})
        if path.startswith(OPEN_INFERENCE_PREFIX):
            return JSONResponse({"error": self.detail}, self.status, headers)
        if path.startswith(DEEPSTACK_PREFIX):
            return JSONResponse({"success": False, "error": self.detail}, self.status, headers)
        return Response(self.model_dump_json(), self.status, headers, MEDIA_TYPE)


def build_error_responses(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Build a route's OpenAPI `responses` for these error statuses."""
    schema = Problem.model_json_schema()
    return {status: {"content": {MEDIA_TYPE: {"schema": schema}}} for status in statuses}


def add_exception_handlers(app: FastAPI) -> None:
    @app.exception_handler(PeakboxError)
    async def handle_peakbox_error(request: Request, error: PeakboxError) -> Response:
        return Problem.from_error(error).to_response(request.scope["path"])

    @app.exception_handler(Exception)
    async def reraise_error(_: Request, error: Exception) -> Response:
        # `ObservabilityMiddleware` responds, as it does for the fast-path routes
        raise error

    @app.exception_handler(HTTPException)
    async def handle_unknown_route(request: Request, error: HTTPException) -> Response:
        detail = f"There is no {request.method} route at this path. /docs lists the routes."
        problem = Problem.from_status(error.status_code, detail)
        return problem.to_response(request.scope["path"], dict(error.headers or {}))
