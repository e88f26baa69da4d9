"""Runs a server: the model in the calling thread, and HTTP in another."""

import socket
import threading

import uvicorn

from spanloom.errors import SpanloomError
from spanloom.serving.app import make_app
from spanloom.serving.batcher import Batcher
from spanloom.serving.metrics import Metrics
from spanloom.serving.model import ServedModel
from spanloom.signals import StopRequest

# Longer than load balancers keep an idle connection, which is mostly 60 seconds, so that they are the ones to close it.
_KEEP_ALIVE_SECONDS = 75


class _HttpServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, stop: StopRequest) -> None:
        super().__init__(config)
        self._stop = stop

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._stop.is_set


def run_server(model: ServedModel, listener: socket.socket, api_key: str | None, stop: StopRequest) -> None:
    """Answer requests until `stop` is set, and then finish those that were accepted.

    The model stays in the thread that loaded it, because each thread that calls torch gets its own pool of workers.
    """
    metrics = Metrics()
    batcher = Batcher(model.predict, metrics)
    config = uvicorn.Config(
        make_app(model, batcher, metrics, api_key),
        log_config=None,
        access_log=False,  # A URL can hold a user's text.
        server_header=False,
        proxy_headers=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    server = _HttpServer(config, stop)

    def run_http() -> None:
        try:
            server.run([listener])
        finally:
            batcher.close()

    thread = threading.Thread(target=run_http, name="http", daemon=True)
    thread.start()
    try:
        batcher.run()
    finally:  # After a second Ctrl-C, requests are still open.
        server.should_exit = server.force_exit = True
        thread.join()
    if not stop.is_set:
        raise SpanloomError("The HTTP server stopped by itself.")
