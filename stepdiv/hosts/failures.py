"""A failure that a server reports inside a reply, often with HTTP 200."""

from collections.abc import Mapping
from typing import Any

FAILED = ("error", "failed", "abort", "aborted", "cancelled", "insufficient_system_resource")
"""The reasons for an ending that are the server's doing, and not the model's."""


class ServerFailure(ValueError):
    """
    The reply is no answer of the model's, so it has no trace. The message has the server's words.

    Attributes:
        code: The server's code for the error, such as 502 or "server_error". Without one it is the
            error's type, the reason for the ending, or None.
    """

    def __init__(self, message: str, code: int | str | None = None) -> None:
        super().__init__(message)
        self.code = code


def failure_of(error: object, fallback_code: int | str | None = None) -> ServerFailure:
    """From a reply's error, which is an object, a sentence or nothing."""
    details: Mapping[str, Any] = error if isinstance(error, Mapping) else {"message": error}
    code = details.get("code") or details.get("type") or fallback_code
    message = f"the request failed ({code or 'no code is given'}), so it has no reply"
    if words := details.get("message"):
        message += f"; the server says: {words!s:.500}"
    return ServerFailure(message, code)
