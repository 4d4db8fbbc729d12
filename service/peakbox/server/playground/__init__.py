"""The playground at `/` and the API reference at `/docs`. They load no external assets."""

from importlib.resources import files

from fastapi import FastAPI, Response

STATIC_FILES = {
    "/": ("index.html", "text/html"),
    "/docs": ("reference.html", "text/html"),
    "/playground/style.css": ("style.css", "text/css"),
    "/playground/common.js": ("common.js", "text/javascript"),
    "/playground/playground.js": ("playground.js", "text/javascript"),
    "/playground/overlay.js": ("overlay.js", "text/javascript"),
    "/playground/webcam.js": ("webcam.js", "text/javascript"),
    "/playground/labels.js": ("labels.js", "text/javascript"),
    "/playground/reference.js": ("reference.js", "text/javascript"),
    "/playground/coffee.jpg": ("coffee.jpg", "image/jpeg"),
    "/playground/smear.jpg": ("smear.jpg", "image/jpeg"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src blob: data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def add_playground_routes(app: FastAPI) -> None:
    for path, (name, media_type) in STATIC_FILES.items():
        _add_static_route(app, path, files(__name__).joinpath(name).read_bytes(), media_type)


def _add_static_route(app: FastAPI, path: str, content: bytes, media_type: str) -> None:
    @app.get(path, include_in_schema=False)
    async def get_static_file() -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)
