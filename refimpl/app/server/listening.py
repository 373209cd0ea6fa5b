"""Running the app on a socket, until a signal ends it."""

import signal
import socket
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from refimpl.app.server.worker import Worker

GRACE = 5  # seconds that a stalled client may hold up the end


class Server(uvicorn.Server):
    """uvicorn's server, which would otherwise wait for every answer to be finished."""

    def __init__(self, app: ASGIApp, worker: Worker) -> None:
        options = {"log_level": "warning", "access_log": False, "lifespan": "off", "timeout_graceful_shutdown": GRACE}
        super().__init__(uvicorn.Config(app, ws="none", **options))  # type: ignore[arg-type]
        self._worker = worker

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._worker.stop()
        await super().shutdown(sockets)


def serve(app: ASGIApp, worker: Worker, listener: socket.socket) -> None:
    server = Server(app, worker)

    def end(number: int, frame: FrameType | None) -> None:
        """uvicorn handles the signal while it runs, and raises it again afterwards."""
        server.should_exit = True

    signal.signal(signal.SIGTERM, end)
    try:
        server.run([listener])
    finally:
        worker.stop()
        worker.join()
