"""`splitserve chat`."""

import contextlib
import io
import sys
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument, Option

from splitserve.cli import flags
from splitserve.errors import UserError


def chat(
    prompt: Annotated[str | None, Argument(help="Without it, a conversation.")] = None,
    router: Annotated[str, Option(help="The router's HOST:PORT.")] = flags.DEFAULT_ROUTER,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.6,
    max_tokens: Annotated[
        int | None, Option(min=1, max=2**31 - 1, show_default="the rest of the context")
    ] = None,
) -> None:
    """Stream an answer over gRPC."""
    import grpc

    from splitserve.rpc import CHANNEL_OPTIONS
    from splitserve.v1.router_pb2 import GenerateRequest
    from splitserve.v1.router_pb2_grpc import RouterStub

    address = flags.router_addresses([router])[0]
    request = GenerateRequest(temperature=temperature, max_tokens=max_tokens)
    if system:
        request.messages.add(role="system", content=_encodable(system))
    is_conversation = prompt is None and sys.stdin.isatty()
    with grpc.insecure_channel(address, CHANNEL_OPTIONS) as channel:
        for question in _questions() if prompt is None else [prompt]:
            request.messages.add(role="user", content=_encodable(question))
            try:
                answer = _print_answer(RouterStub(channel).Generate(request), is_conversation)
            except grpc.RpcError as error:
                if "failed to connect" in (error.details() or ""):
                    raise UserError(
                        f"No router answers at {address}. Start one with `splitserve up`, "
                        "or give its address with --router."
                    ) from None
                if not is_conversation:
                    raise UserError(error.details()) from None
                print(f"Error: {error.details()}", file=sys.stderr)
                request.messages.pop()
            else:
                request.messages.add(role="assistant", content=answer)


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise UserError("The message is not valid UTF-8.") from None
    return text


def _questions() -> Iterator[str]:
    is_terminal = sys.stdin.isatty()
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # _encodable gives the message
    if is_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() line editing)
        print("Type a message. Ctrl-C stops an answer, and Ctrl-D leaves.")
    with contextlib.suppress(EOFError):
        while True:
            if question := input("> " if is_terminal else "").strip():
                yield question


def _print_answer(call: Any, is_conversation: bool) -> str:
    answer = ""
    try:
        for reply in call:
            answer += reply.text
            print(reply.text, end="", flush=True)
    except KeyboardInterrupt:
        call.cancel()
        print()
        if not is_conversation:
            raise
        return answer
    print()
    if sys.stderr.isatty():
        _print_summary(reply)
    return answer


def _print_summary(reply: Any) -> None:
    from rich.console import Console

    usage, trace = reply.usage, reply.trace
    parts = [f"{usage.prompt_tokens} prompt tokens", f"{usage.cached_tokens} cached"]
    if trace.transferred_tokens:
        parts.append(f"{trace.transferred_tokens} handed off over {trace.transport}")
    parts.append(f"{usage.completion_tokens} generated in {trace.timings_ms.decode / 1000:.1f} s")
    Console(stderr=True).print(", ".join(parts), style="dim", highlight=False)
