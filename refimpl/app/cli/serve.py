"""Serve a model to OpenAI and Anthropic clients."""

import argparse
import ipaddress
import os
import socket
from importlib.util import find_spec

from refimpl.app.cli.answering import advice_notes
from refimpl.app.cli.arguments import memory_size, natural, positive
from refimpl.app.cli.banners import banner
from refimpl.app.cli.flags import add_compression_arguments, add_engine_arguments, start_engine
from refimpl.app.cli.original import from_environment
from refimpl.app.serving.sampling_defaults import MAX_TOKENS
from refimpl.support.display import note
from refimpl.support.errors import KVFlashError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=natural, default=8080, help="0 takes a free one (default: %(default)s)")
    add("--api-key", **from_environment("KVFLASH_API_KEY", str), help="that clients must give; or KVFLASH_API_KEY")
    add("--allow-host", action="append", default=[], metavar="NAME", help="a name by which clients reach it")
    add("--allow-origin", action="append", default=[], metavar="URL", help="a web page that may call it")
    add("--no-cors", action="store_true", help="as it is without --allow-origin")
    add("--max-body", type=memory_size, default=16 << 20, metavar="SIZE", help="of a request (default: 16MiB)")
    add("--queue", type=natural, default=16, help="requests that may wait; more get 429 (default: %(default)s)")
    kept = "others kept on the host (default: %(default)s)"
    add("--conversations", "--prefix-cache-slots", type=natural, default=8, metavar="N", help=kept)
    longest = "of an answer, if its request does not say (default: %(default)s)"
    add("--max-tokens", "--default-max-tokens", type=positive, default=MAX_TOKENS, help=longest)
    add("--model-name", metavar="NAME", help="what clients are told (default: the last part of MODEL)")
    add_engine_arguments(parser)
    add_compression_arguments(parser)


def run(args: argparse.Namespace) -> None:
    if not all(map(find_spec, ["fastapi", "llguidance", "uvicorn"])):
        raise KVFlashError("the server needs FastAPI and uvicorn; in the clone, run: pip install -e '.[serve]'")
    if (key := args.api_key) is not None and not (key.isascii() and key.isprintable() and key.strip()):
        raise KVFlashError("--api-key must be printable ASCII, and not empty")
    if args.no_cors and args.allow_origin:
        raise KVFlashError("--no-cors cannot go with --allow-origin")
    from refimpl.app.server.app import make_app
    from refimpl.app.server.guard import Access
    from refimpl.app.server.listening import serve
    from refimpl.app.server.worker import Worker
    from refimpl.app.serving.service import Service

    with _listener(args.host, args.port) as listener:  # first, so that a taken port is known before the model loads
        engine = start_engine(args)
        context = engine.open_context(prompt_length=1)
        note(*banner(context, *engine.notes, *advice_notes(context.model.generation)))
        service = Service(engine, context, args.conversations)
        service.warm_up()

        address, port = listener.getsockname()[:2]
        loopback = ipaddress.ip_address(address).is_loopback
        if not (loopback or args.api_key):
            note(f"kvflash: warning: anyone who can reach {args.host} can use this server; give --api-key")
        origins = [origin.rstrip("/") for origin in args.allow_origin]
        access = Access(args.api_key, [args.host, *args.allow_host], origins, args.max_body, loopback)
        worker, name = Worker(service, args.queue), args.model_name or os.path.basename(os.path.abspath(args.model))
        app = make_app(worker, access, name, args.max_tokens)
        listener.listen()
        note(f"listening on http://{f'[{address}]' if ':' in address else address}:{port}")
        with engine.saving_profile():
            serve(app, worker, listener)


def _listener(host: str, port: int) -> socket.socket:
    """Bound, but refusing connections until the model is ready."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        listener.bind((address[0], port, *address[2:]))
    except (OSError, OverflowError, UnicodeError) as error:
        raise KVFlashError(f"cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}") from error
    return listener
