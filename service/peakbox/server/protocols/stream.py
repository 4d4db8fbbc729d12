"""The WebSocket route `/v1/stream`: one image per binary message, and one result for each."""

import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count

from fastapi import FastAPI, Request, Response
from pydantic import Field
from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from peakbox.errors import BadImage, PeakboxError
from peakbox.imaging.decode import Pixels
from peakbox.loaded_model import LoadedModel
from peakbox.notes import NoteCode
from peakbox.results import Result, remove_notes
from peakbox.server.problems import Problem
from peakbox.server.protocols.detect import Failure, serialize_result
from peakbox.server.query import DetectQuery, parse_query_as
from peakbox.server.request_context import RequestContext, Service
from peakbox.server.uploads.body import validate_body_size
from peakbox.server.websocket import WebSocketConnection
from peakbox.video.tracking.tracker import LOW_SCORE_FRACTION, Tracker

_TEXT_MESSAGE_ERROR = BadImage("The message is text. Send an image file as a binary message.")


class StreamQuery(DetectQuery):
    track: bool = False
    fps: float | None = Field(None, ge=0.001, allow_inf_nan=False)


def add_stream_route(app: FastAPI, service: Service) -> None:
    @app.get("/v1/stream", include_in_schema=False)  # OpenAPI cannot describe a WebSocket
    async def open_stream(request: Request) -> Response:
        query = parse_query_as(StreamQuery, request.scope["query_string"])
        with await service.admit_request(request, query.model, query.revision) as context:
            context.model.resolve_options(query)  # so that an invalid class fails the handshake
        if "websocket" not in request.scope["state"]:
            problem = Problem.from_status(426, "This route is a WebSocket. Connect with ws://.")
            return problem.to_response(request.scope["path"], {"Upgrade": "websocket"})
        return _Stream(service, request, query)


class _Stream(Response):
    """Accepts the connection, and serves one frame at a time. TCP buffers the following frames."""

    def __init__(self, service: Service, request: Request, query: StreamQuery) -> None:
        super().__init__(status_code=101)
        self._service, self._request, self._query = service, request, query
        self._connection: WebSocketConnection = request.scope["state"]["websocket"]
        self._track_ids = count(1)
        self._revision: str | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 101, "headers": []})
        with suppress(ClientDisconnect):
            try:
                for index in count():
                    # Per frame, so that a reloaded model takes over. Nothing is awaited between
                    # the release and the next admission, so the stream keeps its queue slot.
                    with await self._admit_frame() as context:
                        await self._write_outcome(await self._process_frame(context, index))
            except PeakboxError as error:
                await self._write_outcome(Problem.from_error(error))
                await self._connection.close(error)

    async def _admit_frame(self) -> RequestContext:
        query = self._query
        return await self._service.admit_request(self._request, query.model, query.revision)

    async def _process_frame(self, context: RequestContext, index: int) -> bytes | Problem:
        """Read a frame, and return its result as JSON."""

        def reserve_frame(size: int) -> None:
            validate_body_size(size, self._service.config)
            context.permit.reserve_body(size)

        query, model = self._query, context.model
        if model.info.revision != self._revision:
            self._switch_model(model)
        options = self._options
        frame = await self._connection.read_message(
            reserve_frame, self._service.config.upload_timeout
        )
        frame_time = index / query.fps if query.fps else time.monotonic()
        upload = _TEXT_MESSAGE_ERROR if isinstance(frame, str) else frame
        if not query.track:
            return await context.process_image(model.submit, upload, options, serialize_result)
        # Optical flow needs the pixels, so the tracker takes the place of a renderer.
        submit = partial(model.submit_render, render=partial(self._assign_track_ids, frame_time))
        return await context.process_image(submit, upload, options, serialize_result)

    def _switch_model(self, model: LoadedModel) -> None:
        """Resolve the options, and start new tracks, since the classes may have changed."""
        self._revision = model.info.revision
        self._options = model.resolve_options(self._query)
        config = self._options.postprocess
        self._tracker = Tracker(config.min_score, self._track_ids, config.class_min_scores)
        if self._query.track:
            lowered = config.scale_thresholds(LOW_SCORE_FRACTION)
            self._options = replace(self._options, postprocess=lowered)

    def _assign_track_ids(self, frame_time: float, pixels: Pixels, result: Result) -> Result:
        candidate_count = len(result.detections)
        result.detections = self._tracker.update(result.detections, frame_time, pixels)
        if len(result.detections) < candidate_count:  # only low-score boxes were truncated
            return remove_notes(result, NoteCode.CANDIDATE_LIMIT)
        return result

    async def _write_outcome(self, outcome: bytes | Problem) -> None:
        await self._connection.write_text(
            to_json(Failure(error=outcome)) if isinstance(outcome, Problem) else outcome
        )
