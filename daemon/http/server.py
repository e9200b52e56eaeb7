"""The process of `tokend http`: its key, its sockets, its first daemon and its end."""

import argparse
import asyncio
import gc
import logging
import os
import re
import resource
import signal
import socket
import sys
from typing import NoReturn

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from tokend.daemon.client import Client
from tokend.daemon.flags import daemon_options
from tokend.daemon.http import limits
from tokend.daemon.http.command import KEY_VARIABLE
from tokend.daemon.http.connections import TimedConnection, draining
from tokend.daemon.http.daemons import Models
from tokend.daemon.http.guard import Guard, is_loopback
from tokend.daemon.http.routes import Routes
from tokend.daemon.log import log_to
from tokend.daemon.selection import Available, full_name
from tokend.kernels.errors import BadRequest, IOFailure

log = logging.getLogger(__name__)

_KEY = re.compile("[!-~]{1,1024}")
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/*\s]+")
_GRACE_SECONDS = 2  # for the last words of unfinished answers to be sent


class _Server(uvicorn.Server):
    stopping: asyncio.Future[None]

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.stopping.set_result(None)
        await super().shutdown(sockets)


def serve(arguments: argparse.Namespace) -> NoReturn:
    log_to(sys.stderr)
    key = _read_key(arguments.api_key_file)
    for origin in arguments.allow_origin:
        if not _ORIGIN.fullmatch(origin):
            raise BadRequest(
                f"--allow-origin takes one origin with no path, like http://localhost:3000, not {origin!r}"
            )
    listener = _listen(arguments.host, arguments.port, has_key=key is not None)
    options = daemon_options(arguments)
    models = Models(None, options) if arguments.model is None else _start(arguments.model, options)
    for number in (signal.SIGINT, signal.SIGTERM):
        # uvicorn takes these over while it serves, and raises them again once it has ended the answers. A normal exit
        # would then wait for any thread that is still starting a daemon.
        signal.signal(number, lambda number, _: os._exit(128 + number))
    asyncio.run(_run(listener, models, key, arguments.allow_origin))
    raise AssertionError("only a signal ends the server")


async def _run(listener: socket.socket, models: Models, key: str | None, origins: list[str]) -> None:
    stopping: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    host, port = listener.getsockname()[:2]
    app: ASGIApp = Guard(Routes(models, stopping).app, key, origins, public=not is_loopback(host))
    if origins:
        app = CORSMiddleware(app, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
    config = uvicorn.Config(
        draining(app),
        http=TimedConnection,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        limit_concurrency=limits.CONNECTIONS,
        timeout_keep_alive=limits.IDLE_SECONDS,
        timeout_graceful_shutdown=_GRACE_SECONDS,
        h11_max_incomplete_event_size=limits.HEADER_BYTES,
    )
    server = _Server(config)
    server.stopping = stopping
    gc.freeze()  # a full collection of everything imported would hold up a token
    log.info(f"listening on http://{f'[{host}]' if ':' in host else host}:{port}")
    await server.serve([listener])


def _read_key(path: str | None) -> str | None:
    key = os.environ.pop(KEY_VARIABLE, "") or None  # the daemons need not inherit it
    if path is not None:
        try:
            with open(os.path.expanduser(path), encoding="latin-1") as file:
                key = file.read(limits.HEADER_BYTES).strip()
        except OSError as error:
            raise IOFailure(f"cannot read the file that --api-key-file names: {error.strerror}") from None
    if key is not None and not _KEY.fullmatch(key):
        raise BadRequest("the API key must be 1 to 1,024 ASCII letters, digits or signs, with no spaces")
    return key


def _listen(host: str, port: int, has_key: bool) -> socket.socket:
    """On the first address that `host` has. Connections wait in its backlog while the model loads."""
    try:
        # IPv4 first, which `localhost` has even where IPv6 is switched off.
        family, *_, address = min(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM))
        if not (has_key or is_loopback(str(address[0]))):
            raise BadRequest(
                f"other machines could reach --host {host}, so it needs an API key; "
                f"set {KEY_VARIABLE}, or give --api-key-file"
            )
        listener = socket.create_server(address, family=family, backlog=limits.CONNECTIONS)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else str(error)
        raise IOFailure(f"cannot listen on {host}, port {port}: {reason}; choose another --host or --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # inherited, so that no token waits for an ACK
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (wanted := 2 * limits.CONNECTIONS):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
    return listener


def _start(model: str, options: list[str]) -> Models:
    """Fetches and loads the model now, so that its faults are told here, and no request ever starts a download."""
    from tokend.models.fetch import resolve_model

    name = full_name(model)
    path = resolve_model(name).absolute()
    only = Available(os.path.basename(name) if os.path.exists(name) else name, str(path), int(path.stat().st_mtime))
    models = Models(only, options)
    with Client.attach(model, options) as client:
        models.daemon(only).context = client.ready.model.context
    return models
