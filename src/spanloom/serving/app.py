"""The routes, and the steps that every request for a prediction goes through."""

import asyncio
import hmac
import logging
import re
import time
import traceback
from collections.abc import Callable
from functools import partial

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from spanloom.errors import InputError, SpanloomError
from spanloom.serving import inference_api, tei
from spanloom.serving.batcher import Batcher
from spanloom.serving.limits import BODY_SECONDS, RequestError
from spanloom.serving.metrics import Metrics
from spanloom.serving.model import Call, ServedModel
from spanloom.serving.page import render_page

log = logging.getLogger(__name__)
_HUNG_UP = 499  # nginx's status for this. Nobody receives it.
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


def make_app(model: ServedModel, batcher: Batcher, metrics: Metrics, api_key: str | None) -> FastAPI:
    """The routes are plain ones, because FastAPI's own read a whole body before its size could be checked."""
    routes = _Routes(model, batcher, metrics, api_key)
    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: _no_route, RequestError: _refusal})
    app.add_route("/", routes.inference_api, ["POST"])
    app.add_route("/predict", routes.tei, ["POST"])
    app.add_route("/pipeline/{task}", routes.inference_api, ["POST"])
    app.add_route("/", routes.page, ["GET"])
    app.add_route("/health", routes.health, ["GET"])
    app.add_route("/info", routes.info, ["GET"])
    app.add_route("/metrics", routes.metrics, ["GET"])
    return app


_JSON_START = re.compile(rb'\s*\{\s*["}]')


class _Routes:
    def __init__(self, model: ServedModel, batcher: Batcher, metrics: Metrics, api_key: str | None) -> None:
        self._model = model
        self._batcher = batcher
        self._metrics = metrics
        self._api_key = api_key
        self._page, self._page_policy = render_page()
        self._open_requests = 0

    async def page(self, request: Request) -> Response:
        """It says nothing about the model, so it needs no key."""
        return HTMLResponse(self._page, headers={"Content-Security-Policy": self._page_policy})

    async def health(self, request: Request) -> Response:
        """The server starts after the model has answered once, and ends with the model's thread."""
        return Response()

    async def info(self, request: Request) -> Response:
        self._check_key(request)
        return JSONResponse(tei.info(self._model) | {"pipelines": list(inference_api.pipelines(self._model))})

    async def metrics(self, request: Request) -> Response:
        self._check_key(request)
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def inference_api(self, request: Request) -> Response:
        parse = partial(inference_api.parse, self._model, pipeline=request.path_params.get("task"))
        return await self._predict(request, parse)

    async def tei(self, request: Request) -> Response:
        return await self._predict(request, partial(tei.parse, self._model))

    async def _predict(self, request: Request, parse: Callable[[object], Call]) -> Response:
        start = time.perf_counter()
        self._metrics.requests.inc()
        self._open_requests += 1
        try:
            self._check_key(request)
            if self._open_requests > (limit := self._model.limits.max_queue):
                raise RequestError(429, "overloaded", f"The queue is full, with {limit:,} requests. Try again soon.")
            response = await self._answer(request, parse(await self._read_document(request)))
        except Exception as error:
            return await self._refuse(request, error)
        except asyncio.CancelledError:  # A second Ctrl-C. uvicorn would print a traceback for each open request.
            return await self._refuse(request, RequestError(503, "unhealthy", "The server was stopped."))
        finally:
            self._open_requests -= 1
        self._metrics.successes.inc()
        self._metrics.request_seconds.observe(time.perf_counter() - start)
        return response

    async def _refuse(self, request: Request, error: Exception) -> Response:
        refusal = _as_request_error(error)
        traceback.clear_frames(error.__traceback__)  # They would hold the inputs until the garbage collector runs.
        self._metrics.failures.labels(refusal.kind).inc()
        return await _refusal(request, refusal)

    async def _answer(self, request: Request, call: Call) -> Response:
        hung_up = asyncio.ensure_future(request.receive())  # After the body, the only message left is a disconnect.
        try:
            answer = await self._batcher.submit(call.rows, call.settings, hung_up)
        finally:
            hung_up.cancel()
        if answer is None:
            raise ClientDisconnect
        self._metrics.queue_seconds.observe(answer.queue_seconds)
        self._metrics.model_seconds.observe(answer.model_seconds)
        timing = f"queue;dur={1000 * answer.queue_seconds:.3f}, model;dur={1000 * answer.model_seconds:.3f}"
        headers = {"Server-Timing": timing}
        if truncated := sum(result.is_truncated for result in answer.results):
            headers["X-Truncated-Inputs"] = str(truncated)
        return JSONResponse(call.reply(answer.results), headers=headers)

    async def _read_document(self, request: Request) -> object:
        """Return the body as JSON. Plain text stands for `{"inputs": TEXT}`."""
        limit = self._model.limits.max_body_bytes
        _check_size(int(request.headers.get("content-length", 0)), limit)
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    _check_size(len(body), limit)
        except TimeoutError:
            raise RequestError(408, "timeout", f"The body did not arrive within {BODY_SECONDS} seconds.") from None
        # A browser's `fetch` declares JSON as plain text, unless it is told otherwise.
        is_text = request.headers.get("content-type", "").startswith("text/plain") and not _JSON_START.match(body)
        try:
            return {"inputs": body.decode()} if is_text else from_json(body, allow_inf_nan=False, cache_strings=False)
        except ValueError as error:
            raise InputError(f"The body is not {'UTF-8' if is_text else 'JSON'}: {error}.") from None

    def _check_key(self, request: Request) -> None:
        if self._api_key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode(), self._api_key.encode()):
            raise RequestError(401, "unauthorized", "Send the server's key in the header `Authorization: Bearer KEY`.")


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise RequestError(413, "validation", f"The body is larger than the limit of {limit:,} bytes.")


def _as_request_error(error: Exception) -> RequestError:
    """Log a failure that is not the client's doing. Its message may quote an input, so the log has only its place."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, InputError):
        return RequestError(422, "validation", str(error))
    if isinstance(error, ClientDisconnect):
        return RequestError(_HUNG_UP, "hung_up", "The client hung up.")
    name = type(error).__name__
    log.error("A request failed with %s, at:\n%s", name, "".join(traceback.format_tb(error.__traceback__)).rstrip())
    message = str(error) if isinstance(error, SpanloomError) else f"The model failed with {name}. See the server's log."
    return RequestError(500, "backend", message)


async def _refusal(request: Request, error: Exception) -> Response:
    """text-embeddings-inference capitalizes the kind of an error, and `InferenceClient` knows it in lower case."""
    assert isinstance(error, RequestError)
    kind = error.kind.capitalize() if request.scope["path"] == "/predict" else error.kind
    return JSONResponse({"error": str(error), "error_type": kind}, error.status, _ERROR_HEADERS.get(error.status))


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail}. The routes are POST /, /predict, /pipeline/NAME and GET /, /health, /info, /metrics."
    return JSONResponse({"error": message, "error_type": "route"}, error.status_code, error.headers)
