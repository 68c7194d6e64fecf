"""A read-only web server for some runs. No part of a request ever becomes a path."""

import ipaddress
import re
import socket
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from starlette.applications import Starlette
from starlette.datastructures import QueryParams
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from gradsight._core.errors import GradsightError, nearest
from gradsight._export.text import printable
from . import STATIC
from .answers import Answers, NotFound
from .points import EVERY_STEP, Detail, as_json
from .runs import Runs

_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def application(runs: Runs, hosts: Sequence[str]) -> Starlette:
    """`hosts` are the name and the address that the server listens on."""
    files = {x.relative_to(STATIC).as_posix(): x for x in STATIC.rglob("*") if x.suffix in _TYPES}

    def api(request: Request) -> Response:
        try:
            answer = _answer(runs.current(), request.path_params["what"], request.query_params)
        except GradsightError as error:
            status = 404 if isinstance(error, NotFound) else 400
            return PlainTextResponse(printable(str(error)), status)
        return Response(as_json(answer), media_type="application/json")

    def static(request: Request) -> Response:
        name = request.path_params["name"] or "index.html"
        if name == "favicon.ico":
            return Response(status_code=204)  # browsers ask unbidden, and log a refusal
        if name not in files:
            return PlainTextResponse("There is no such page.", 404)
        return Response(files[name].read_bytes(), media_type=_TYPES[files[name].suffix])

    async def guard(
        request: Request, proceed: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        if _is_our_host(request.headers.get("host", ""), hosts):
            response = await proceed(request)
        else:
            cure = "Open the address that gradsight view printed, or give this name as --host."
            response = PlainTextResponse(f"The viewer does not answer to this name. {cure}", 400)
        response.headers.update(_HEADERS)
        return response

    return Starlette(
        routes=[Route("/api/{what}", api), Route("/{name:path}", static)],
        middleware=[Middleware(BaseHTTPMiddleware, dispatch=guard)],
    )


def _is_our_host(header: str, hosts: Sequence[str]) -> bool:
    """Whether the Host header names this server. Refusing other names stops DNS rebinding."""
    match = re.fullmatch(r"(?:\[([0-9a-f:.]+)\]|([^:]+))(?::[0-9]+)?", header.lower())
    if match is None:
        return False
    name = match[1] or match[2]
    if name in ("localhost", "127.0.0.1", "::1", *map(str.lower, hosts)):
        return True
    if {"0.0.0.0", "::"}.isdisjoint(hosts):
        return False
    try:
        ipaddress.ip_address(name)  # listening on every address, it may be reached by any
    except ValueError:
        return name == socket.gethostname().lower()
    return True


def _answer(runs: Sequence[Answers], what: str, query: QueryParams) -> Any:
    if what == "runs":
        return [run.summary() | {"idle_seconds": run.idle_seconds()} for run in runs]
    if what not in ("findings", "overview", "layer", "comparison"):
        raise NotFound(
            f"There is no api/{what}. There are runs, findings, overview, layer and comparison."
        )
    run = _run(runs, query)
    if what == "findings":
        return run.findings()
    first, last = _integer(query, "from", EVERY_STEP[0]), _integer(query, "to", EVERY_STEP[-1])
    if first > last:
        raise GradsightError(f"from={first} lies after to={last}. Swap them.")
    optimizer, steps = query.get("optimizer") or None, range(first, last + 1)
    if what == "overview":
        return run.overview(optimizer, steps, Detail())
    if what == "comparison":
        return run.comparison(_named(runs, query.get("other", "")), optimizer, steps, Detail())
    if "name" not in query:
        raise GradsightError("Say which layer, with name=.")
    return run.layers(optimizer, [query["name"]], steps, Detail()).answer(query["name"])


def _run(runs: Sequence[Answers], query: QueryParams) -> Answers:
    """By `run_name`, or by its place in `run`."""
    if (name := query.get("run_name")) is not None:
        return _named(runs, name)
    if (index := _integer(query, "run", 0)) not in range(len(runs)):
        raise NotFound(f"There is no run {index}. The {len(runs)} runs are counted from 0.")
    return runs[index]


def _named(runs: Sequence[Answers], name: str) -> Answers:
    names = [run.name for run in runs]
    if name not in names:
        raise NotFound(f"There is no run {name!r}. {nearest(name, names)}")
    return runs[names.index(name)]


def _integer(query: QueryParams, key: str, default: int) -> int:
    text = query.get(key)
    if not text:
        return default
    if not re.fullmatch(r"-?[0-9]{1,18}", text):
        raise GradsightError(f"{key}= takes a whole number of up to 18 digits, not {text!r}.")
    return int(text)
