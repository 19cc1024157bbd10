"""Errors as JSON, in a shape that OpenAI's and Anthropic's clients both read."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from verifier_rl.rewards.errors import FatalVerifierError, UnknownTaskError, VerifierError


def error_reply(status: int, message: str, headers: dict[str, str] | None = None) -> JSONResponse:
    """The reply for a request that the server itself turns down."""
    kind = "invalid_request_error" if status < 500 else "api_error"
    text = message.encode(errors="replace").decode()
    return JSONResponse({"type": "error", "error": {"type": kind, "message": text}}, status, headers)


def add_error_replies(app: FastAPI) -> None:
    """A request's own fault is 422. A score that is unknown is 503, or 502 if trying again cannot help."""

    def invalid(request: Request, error: Exception) -> JSONResponse:
        if not isinstance(error, RequestValidationError):
            return error_reply(422, str(error))
        if "json" not in request.headers.get("content-type", ""):
            return error_reply(415, "Send the body with the header Content-Type: application/json")
        causes = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:3])
        return error_reply(422, "; ".join(causes))

    def unknown(request: Request, error: Exception) -> JSONResponse:
        return error_reply(502 if isinstance(error, FatalVerifierError) else 503, str(error))

    for kind in (RequestValidationError, ValueError, TypeError, UnknownTaskError):
        app.add_exception_handler(kind, invalid)
    app.add_exception_handler(VerifierError, unknown)
