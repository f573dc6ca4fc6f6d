"""Builds requests, with errors that name the value at fault."""

from typing import Any, TypeVar

from google.protobuf.message import Message

from duetto.platform.errors import InputError

Request = TypeVar("Request", bound=Message)


def build_request(kind: type[Request], **fields: Any) -> Request:
    """The message. A value that its field cannot hold is an `InputError` that names the field."""
    request = kind()
    for name, value in fields.items():
        try:
            request.MergeFrom(kind(**{name: value}))
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{name} cannot be {value!r:.100}: {error}") from error
    return request


def valid_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{text!r:.100} is not valid UTF-8") from None
    return text
