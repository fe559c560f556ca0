"""`splitserve chat`."""

import contextlib
import io
import sys
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument, Option

from splitserve.cli import flags
from splitserve.config import DEFAULT_ROUTER, ApiKey, CaCerts, Security
from splitserve.errors import UserError


@flags.with_flag_groups
def chat(
    prompt: Annotated[str | None, Argument(help="Without it, a conversation.")] = None,
    router: Annotated[str, Option(help="The router's HOST:PORT.")] = DEFAULT_ROUTER,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.6,
    api_key: ApiKey = None,
    ssl_ca_certs: CaCerts = None,
    max_tokens: Annotated[
        int | None, Option(min=1, max=2**31 - 1, show_default="the rest of the context")
    ] = None,
) -> None:
    """Stream an answer over gRPC."""
    from splitserve.client import Client, Error, Message

    address = flags.router_addresses([router])[0]
    messages: list[Message] = [{"role": "system", "content": _encodable(system)}] if system else []
    is_conversation = prompt is None and sys.stdin.isatty()
    Security(api_key, ssl_ca_certs=ssl_ca_certs)  # checks them
    with Client(address, api_key, tls=ssl_ca_certs or False) as client:
        for question in _questions() if prompt is None else [prompt]:
            messages.append({"role": "user", "content": _encodable(question)})
            try:
                replies = client.stream(messages, temperature=temperature, max_tokens=max_tokens)
                answer = _print_answer(replies, is_conversation)
            except Error as error:
                if "failed to connect" in str(error):
                    raise UserError(
                        f"No router answers at {address}. Start one with `splitserve up`, "
                        "or give its address with --router."
                    ) from None
                if not is_conversation:
                    raise UserError(str(error)) from None
                print(f"Error: {error}", file=sys.stderr)
                messages.pop()
            else:
                messages.append({"role": "assistant", "content": answer})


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
            print(reply.reasoning, end="", file=sys.stderr, flush=True)
            print(reply.text, end="", flush=True)
    except KeyboardInterrupt:
        call.close()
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
