"""The routes. Each turns a body into a `Request`, queues it, and turns the worker's events into a reply."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import asdict
from importlib import resources
from typing import Any

import fastapi
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import HTMLResponse, JSONResponse, Response, StreamingResponse

from refimpl.app.server.anthropic_api import Messages
from refimpl.app.server.fields import Body, Defaults
from refimpl.app.server.guard import Access, Guard
from refimpl.app.server.limits import MOST_IDS, MOST_VALUES, read_json
from refimpl.app.server.openai_api import ChatCompletion, Completion
from refimpl.app.server.parts import answers, steps
from refimpl.app.server.refusals import Refusal
from refimpl.app.server.responses_api import Responses
from refimpl.app.server.worker import Job, Worker
from refimpl.app.serving.prompting import TooLong
from refimpl.support.errors import KVFlashError

PAGE_RULES = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; connect-src 'self'"
REFUSED: Any = {"4XX": {"description": "An error, in the format of the route's API"}}


class _BoundedRequest(fastapi.Request):
    async def json(self) -> Any:
        most_values = MOST_IDS if self.url.path == "/v1/completions" else MOST_VALUES
        try:
            return read_json(await self.body(), "the body", most_values)
        except KVFlashError as error:  # FastAPI would hide the reason of any other kind
            raise HTTPException(400, str(error)) from error


class _BoundedRoute(APIRoute):
    """A route whose body is parsed within the limits of `read_json`."""

    def get_route_handler(self) -> Callable[[fastapi.Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def bounded(http: fastapi.Request) -> Response:
            return await handler(_BoundedRequest(http.scope, http.receive))

        return bounded


def make_app(worker: Worker, access: Access, name: str, default_max_tokens: int) -> fastapi.FastAPI:
    app = fastapi.FastAPI(title="kvflash", docs_url=None, redoc_url=None, responses=REFUSED)  # those pages load scripts
    app.router.route_class = _BoundedRoute
    service, page = worker.service, _live_page()
    settings, defaults = service.context.settings, Defaults(default_max_tokens, service.context.model.generation)

    async def respond(body: Body, http: fastapi.Request) -> Response:
        job = worker.submit(await worker.prepare(lambda: service.prepare(body.requests(defaults))))
        watcher = asyncio.create_task(cancel_on_disconnect(job, http))

        async def stream() -> AsyncIterator[str]:
            try:
                async for text in body.streamed(steps(job.events(), is_streamed=True), name):
                    yield text
            except Refusal as refusal:  # the status has gone out already
                yield body.failure(refusal.body(http.url.path))
            finally:
                watcher.cancel()
                worker.cancel(job)

        if body.stream:
            return StreamingResponse(stream(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        try:
            return JSONResponse(body.whole(await answers(steps(job.events(), is_streamed=False)), name))
        finally:
            watcher.cancel()
            worker.cancel(job)

    async def cancel_on_disconnect(job: Job, http: fastapi.Request) -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass
        worker.cancel(job)

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatCompletion, http: fastapi.Request) -> Response:
        return await respond(body, http)

    @app.post("/v1/completions")
    async def completions(body: Completion, http: fastapi.Request) -> Response:
        return await respond(body, http)

    @app.post("/v1/responses")
    async def responses(body: Responses, http: fastapi.Request) -> Response:
        return await respond(body, http)

    @app.post("/v1/messages")
    async def messages(body: Messages, http: fastapi.Request) -> Response:
        return await respond(body, http)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(body: Messages) -> dict[str, int]:
        return {"input_tokens": await worker.prepare(lambda: service.prompter.count(body.chat()))}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model(name)], "has_more": False}

    @app.get("/v1/models/{wanted:path}")
    async def model(wanted: str) -> dict[str, Any]:
        if wanted != name:
            raise Refusal(404, f"this server's one model is {name}", "model_not_found")
        for_openai = {"id": name, "object": "model", "created": 0, "owned_by": "kvflash"}
        for_anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
        lengths = {"context_length": settings.max_ctx, "max_context_length": settings.max_ctx}
        return for_openai | for_anthropic | lengths

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/status")
    async def status() -> dict[str, Any]:
        return {"model": name, "policy": service.context.policy_name, "settings": asdict(settings), **worker.status()}

    @app.get("/", response_class=HTMLResponse)
    async def live_page() -> HTMLResponse:
        return HTMLResponse(page, headers={"Content-Security-Policy": f"{PAGE_RULES}; frame-ancestors 'none'"})

    for kind in (Refusal, KVFlashError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(Guard, access=access)
    if access.origins:  # outside the guard, as a browser's preflight carries no key
        app.add_middleware(CORSMiddleware, allow_origins=list(access.origins), allow_methods=["*"], allow_headers=["*"])
    return app


async def _refuse(http: fastapi.Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        fault = max(error.errors(), key=lambda each: len(each["loc"]))  # in a union, the branch that got furthest
        where = ".".join(str(part) for part in fault["loc"][1:] if re.fullmatch(r"[\w-]+", str(part))) or "the body"
        unknown = fault["type"] == "extra_forbidden"
        refusal = Refusal(400, f"{where}: {'this server does not support that field' if unknown else fault['msg']}")
    elif isinstance(error, HTTPException):
        refusal = Refusal(error.status_code, error.detail)
    elif not isinstance(error, Refusal | KVFlashError):
        refusal = Refusal(500, f"the request failed with {type(error).__name__}")
    else:
        code = "context_length_exceeded" if isinstance(error, TooLong) else None
        refusal = error if isinstance(error, Refusal) else Refusal(400, str(error), code)
    response = refusal.response(http.url.path)
    response.headers.update(getattr(error, "headers", None) or {})
    return response


def _live_page() -> str:
    """With the trace page's style sheet, so that a chunk looks the same on both."""
    files = resources.files("refimpl")
    trace_page = (files / "conformance/pagers/trace_page.html").read_text("utf-8")
    (style,) = re.findall("<style>.*</style>", trace_page, re.DOTALL)
    return (files / "app/server/live_page.html").read_text("utf-8").replace("TRACE_PAGE_STYLE", style)
