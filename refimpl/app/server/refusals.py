"""An HTTP error, in the format of the API that the client speaks."""

from typing import Any

from starlette.responses import JSONResponse

ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class Refusal(Exception):
    """A request that gets an error in place of an answer."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    def body(self, path: str) -> dict[str, Any]:
        message = str(self)[:1000].encode(errors="replace").decode()  # it may quote the client
        ours = self.status >= 500
        if path.startswith("/v1/messages"):
            kind = "api_error" if ours else ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
            return {"type": "error", "error": {"type": kind, "message": message}}
        kind = "server_error" if ours else "rate_limit_error" if self.status == 429 else "invalid_request_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": self.code}}

    def response(self, path: str) -> JSONResponse:
        return JSONResponse(self.body(path), self.status, {"Retry-After": "1"} if self.status == 429 else None)
