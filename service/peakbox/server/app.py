"""The FastAPI application, and the health, metadata and metrics routes."""

from fastapi import FastAPI, Request, Response
from opentelemetry.trace import Tracer
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, Field
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from peakbox import __version__
from peakbox.results import ModelInfo
from peakbox.server.access import ApiKeyMiddleware, OriginCheckMiddleware, add_cors_middleware
from peakbox.server.metrics import Metrics
from peakbox.server.models.registry import ModelRegistry
from peakbox.server.observability import ObservabilityMiddleware
from peakbox.server.playground import add_playground_routes
from peakbox.server.playground.preview import add_preview_route
from peakbox.server.problems import add_exception_handlers, build_error_responses
from peakbox.server.protocols.deepstack import add_deepstack_routes
from peakbox.server.protocols.detect import add_detect_routes
from peakbox.server.protocols.open_inference import add_open_inference_routes
from peakbox.server.protocols.render import add_render_route
from peakbox.server.protocols.stream import add_stream_route
from peakbox.server.request_context import Service
from peakbox.server.tracing import TracingMiddleware
from peakbox.server.websocket import WebSocketHandshakeMiddleware

_FAST_PATH_ROUTES = (
    "/v1/stream",
    "/v1/detect",
    "/v1/detect/batch",
    "/v1/render",
    "/v1/vision/detection",
)


class ModelList(BaseModel):
    models: list[ModelInfo]
    default: str | None = Field(description="The model used when a request specifies none.")


def create_app(service: Service, on_loopback: bool, tracer: Tracer | None = None) -> ASGIApp:
    config = service.config
    app: ASGIApp = _FastPathDispatcher(create_routes(service))
    if config.api_key:
        app = ApiKeyMiddleware(app, config.api_key)
    app = OriginCheckMiddleware(app, config, on_loopback)
    app = ObservabilityMiddleware(app, service.metrics, config.log_requests)
    if tracer:
        app = TracingMiddleware(app, tracer)
    return WebSocketHandshakeMiddleware(add_cors_middleware(app, config.cors_origins))


def create_routes(service: Service) -> FastAPI:
    app = FastAPI(
        title="Peakbox",
        summary="Images in, boxes out.",
        version=__version__,
        # FastAPI's pages load assets from a CDN, so the playground has its own
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    add_exception_handlers(app)
    add_detect_routes(app, service)
    add_render_route(app, service)
    add_stream_route(app, service)
    _add_server_routes(app, service.models, service.metrics)
    add_deepstack_routes(app, service)
    add_open_inference_routes(app, service)
    add_playground_routes(app)
    add_preview_route(app, service)
    if service.config.api_key:
        document = app.openapi()
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
    return app


class _FastPathDispatcher:
    """ASGI application that calls the inference routes directly, and FastAPI for the rest.

    Those routes parse requests and build responses themselves, so FastAPI's layers are pure
    overhead.
    """

    def __init__(self, app: FastAPI) -> None:
        self._app = app
        self._routes = {
            (method, route.path): route
            for route in app.routes
            if isinstance(route, Route) and route.path in _FAST_PATH_ROUTES
            for method in route.methods or ()
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = self._routes.get((scope["method"], scope["path"]))
        if route is None:
            await self._app(scope, receive, send)
        else:
            scope["route"] = route
            response = await route.endpoint(Request(scope, receive))
            await response(scope, receive, send)


def _add_server_routes(app: FastAPI, models: ModelRegistry, metrics: Metrics) -> None:
    @app.get("/v1/models", responses=build_error_responses(401, 403, 503))
    async def list_models() -> ModelList:
        """List each model's card and device."""
        models.get_catalog()  # raises while there is no model
        return ModelList(models=models.list_model_info(), default=models.default)

    @app.get("/v1/models/{name}", responses=build_error_responses(401, 403, 404, 422, 503))
    async def describe_model(name: str) -> ModelInfo:
        """Return one model's card and device."""
        return models.get_model_info(name)

    # The routes' names are part of their OpenAPI operation IDs, which generated clients use.
    @app.get("/healthz", name="alive")
    async def check_liveness() -> dict[str, str]:
        """Report liveness: 200 while the process responds, even while models load."""
        return {"status": "alive"}

    @app.get("/readyz", name="ready", responses=build_error_responses(503))
    async def check_readiness() -> dict[str, str]:
        """Report readiness: 200 once every model is warmed up; 503 before and in shutdown."""
        models.validate_ready()
        return {"status": "ready"}

    @app.get(
        "/metrics",
        name="prometheus",
        response_class=Response,
        responses=build_error_responses(401, 403),
    )
    async def get_metrics() -> Response:
        """Return the metrics in the Prometheus text format."""
        return Response(metrics.render_text(), media_type=CONTENT_TYPE_LATEST)
