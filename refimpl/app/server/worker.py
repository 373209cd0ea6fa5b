"""The one thread that owns the model, and the queue in front of it."""

import asyncio
import logging
import threading
import time
import traceback
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, TypeVar

from refimpl.app.server.parts import Quiet
from refimpl.app.server.refusals import Refusal
from refimpl.app.serving.events import Event, Report
from refimpl.app.serving.prompting import TooLong
from refimpl.app.serving.service import Prepared, Service
from refimpl.support.errors import KVFlashError

QUIET = 10  # seconds without an event, after which a stream shows that it is alive
PREPARED_AT_ONCE = 4  # prompts, each of which may take a second and much memory
log = logging.getLogger("kvflash")
Made = TypeVar("Made")


class Job:
    """A client's prompts on their way: the worker puts events in, and the client's coroutine takes them out."""

    def __init__(self, requests: list[Prepared]) -> None:
        self.requests, self.cancelled, self.ended_in_calls = requests, False, False
        self._loop, self._events = asyncio.get_running_loop(), asyncio.Queue[Event | Quiet | Refusal | None]()

    def put(self, event: Event | Refusal | None) -> None:
        """None is the end."""
        with suppress(RuntimeError):  # the server has gone
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def events(self) -> AsyncIterator[Event | Quiet]:
        """What `Service.answer` yields, and `Quiet` whenever there has been nothing for long."""
        while True:
            try:
                event = await asyncio.wait_for(self._events.get(), QUIET)
            except TimeoutError:
                event = Quiet()
            if isinstance(event, Refusal):
                raise event
            if event is None:
                return
            yield event


class Worker:
    """First come, first served. At most `most_waiting` jobs wait behind the running one."""

    def __init__(self, service: Service, most_waiting: int) -> None:
        self.service, self._most_waiting = service, most_waiting
        self._jobs, self._changed, self._stopping = deque[Job](), threading.Condition(), False  # the first is running
        self._served, self._last, self._progress = 0, dict[str, Any](), ("idle", 0, 0, 0.0)
        self._preparing, self._places = set[Future[Any]](), asyncio.Semaphore(PREPARED_AT_ONCE)
        self._thread = threading.Thread(target=self._work, name="kvflash worker", daemon=True)
        self._thread.start()

    async def prepare(self, make: Callable[[], Made]) -> Made:
        """Render and tokenise a prompt on a thread of its own, which neither `stop` nor the process's end waits for."""
        made = Future[Made]()

        def run() -> None:
            with suppress(InvalidStateError):  # `stop` has answered already
                try:
                    made.set_result(make())
                except Exception as error:
                    made.set_exception(error)

        async with self._places:
            if self._stopping:
                raise Refusal(503, "the server is shutting down")
            self._preparing.add(made)
            made.add_done_callback(self._preparing.discard)
            threading.Thread(target=run, name="kvflash prompt", daemon=True).start()
            return await asyncio.wrap_future(made)

    def submit(self, requests: list[Prepared]) -> Job:
        with self._changed:
            if self._stopping:
                raise Refusal(503, "the server is shutting down")
            if len(self._jobs) > self._most_waiting:
                raise Refusal(429, f"the queue is full, with {self._most_waiting} waiting; try again shortly")
            self._jobs.append(job := Job(requests))
            self._changed.notify()
        return job

    def cancel(self, job: Job, reason: Refusal | None = None) -> None:
        """A waiting job gives up its place at once, and the running one stops at its next batch or token."""
        with self._changed:
            job.cancelled = True
            if job in self._jobs:
                job.put(reason or Refusal(499, "the client has gone"))
                if job is not self._jobs[0]:
                    self._jobs.remove(job)

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            for job in list(self._jobs):
                self.cancel(job, Refusal(503, "the server is shutting down"))
            self._changed.notify()
        for made in list(self._preparing):
            with suppress(InvalidStateError):
                made.set_exception(Refusal(503, "the server is shutting down"))

    def join(self) -> None:
        self._thread.join()

    def status(self) -> dict[str, Any]:
        """For the live page. It has no text, and is read from another thread, so it may be a step behind."""
        context, (doing, first, total, since) = self.service.context, self._progress
        table, done = context.page_table, max(len(context) - first, 0)
        kinds = [
            "protected" if table.is_protected(c) else "resident" if c in table.block_of else "host"
            for c in range(table.chunks)
        ]
        speed = 0 if doing == "idle" else done / max(time.perf_counter() - since, 1e-3)
        work = {"doing": doing, "tokens": len(context), "prompt_tokens": total, "tokens_per_second": speed}
        queue = {"waiting": max(len(self._jobs) - 1, 0), "most_waiting": self._most_waiting, "served": self._served}
        return work | queue | {"chunks": kinds, "parked": len(self.service.sessions.parked), "last": self._last}

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._stopping)
                if self._stopping:
                    return
                job = self._jobs[0]
            ending = self._run(job)
            with self._changed:  # before the client hears of it, or its next request could find the queue full
                self._jobs.popleft()
                self._progress = "idle", 0, 0, 0.0
            job.put(ending)
            if not (ending or job.ended_in_calls or self._jobs):
                self._read_ahead(job.requests[-1])

    def _run(self, job: Job) -> Refusal | None:
        try:
            for request in job.requests:
                self._answer(job, request)
        except InterruptedError:
            return Refusal(499, "the client has gone")  # the context is at its last whole batch, for a retry
        except TooLong as error:
            return Refusal(400, str(error), "context_length_exceeded")
        except Exception as error:
            ours = isinstance(error, KVFlashError)  # another error's own words might quote the prompt
            where = "".join(traceback.format_tb(error.__traceback__))
            log.warning("a request failed: %s", error if ours else f"{type(error).__name__}\n{where}")
            return Refusal(500, str(error) if ours else f"the request failed with {type(error).__name__}")
        return None

    def _answer(self, job: Job, request: Prepared) -> None:
        context, total = self.service.context, len(request.prompt.ids)

        def pulse(length: int) -> None:
            if job.cancelled:
                raise InterruptedError
            if self._progress[0] == "starting":
                self._progress = "reading", length, total, time.perf_counter()

        pulse(0)
        self._progress = "starting", len(context), total, time.perf_counter()
        for event in self.service.answer(request, pulse):
            if isinstance(event, Report) and event.ending is None:
                self._progress = "writing", len(context), total, time.perf_counter()
            elif isinstance(event, Report):
                counts = {name: getattr(event, f"{name}_tokens") for name in ("prompt", "cached", "completion")}
                self._served, self._last = self._served + 1, counts | event.figures()
                job.ended_in_calls = bool(event.calls)
            job.put(event)

    def _read_ahead(self, answered: Prepared) -> None:
        """While no client waits. It is only a saving, so it may fail."""
        total = len(answered.prompt.ids)

        def pulse(length: int) -> None:
            if self._jobs or self._stopping:
                raise InterruptedError
            if self._progress[0] == "idle":
                self._progress = "reading", length, total, time.perf_counter()

        try:
            self.service.read_ahead(answered, pulse)
        except (InterruptedError, KVFlashError):
            pass
        except Exception as error:
            log.warning("reading ahead failed with %s", type(error).__name__)
        self._progress = "idle", 0, 0, 0.0
