"""What every HTTP request goes through: the token check, and turning a refusal into a status."""

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from duetto.actors.http.ray_state import is_state_call_with_ray_token
from duetto.platform.api import errors
from duetto.platform.api.access import Authenticator, Caller
from duetto.platform.errors import DuettoError, InputError

AUTHENTICATOR = web.AppKey("authenticator", Authenticator)

_STATUSES: dict[type[DuettoError], int] = {
    errors.UnauthenticatedError: 401,
    errors.PermissionDeniedError: 403,
    errors.NotFoundError: 404,
    errors.ExhaustedError: 429,
    errors.UnavailableError: 503,
    InputError: 400,
    DuettoError: 409,
}
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", "Server": "Duetto"}


def caller_of(request: web.Request) -> Caller:
    """Call it again during a long reply, so that revoking the token also ends that reply."""
    return request.app[AUTHENTICATOR].identify(_secret(request))


def require_token(sign_in: Handler) -> Middleware:
    """Admits no request without a token, whatever its route. A browser that asks for `/` is given `sign_in`."""

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if not is_state_call_with_ray_token(request):
                request.app[AUTHENTICATOR].admit(_secret(request))
            return await handler(request)
        except DuettoError as error:
            if request.writer.output_size and request.transport:
                request.transport.abort()  # a reply that has begun must not look complete
            response: web.StreamResponse = refusal(error)
            if response.status == 401:
                response = await sign_in(request) if request.path == "/" else response
                response.headers["WWW-Authenticate"] = "Bearer"
                response.set_status(401)
            return response

    return middleware


def refusal(error: DuettoError) -> web.Response:
    status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
    reason = str(error).encode(errors="backslashreplace")
    return web.Response(status=status, body=reason, content_type="text/plain", charset="utf-8")


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


def whole_number(text: str, what: str, digits: int = 18) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= digits):
        raise InputError(f"{what} must be a whole number of at most {digits} digits, not {text[:40]!r}")
    return int(text)


def _secret(request: web.Request) -> str:
    scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""
