"""`splitserve chat`."""

import contextlib
import io
import sys
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from splitserve.cli import flags
from splitserve.config import DEFAULT_ROUTER, ApiKey, CaCerts, Security
from splitserve.errors import UserError

if TYPE_CHECKING:
    from splitserve.v1.router_pb2 import GenerateReply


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
    messages: list[Message] = []
    if system:
        messages.append({"role": "system", "content": _check_utf8(system)})
    is_conversation = prompt is None and sys.stdin.isatty()
    # Making this refuses a key or a certificate file that cannot work.
    Security.of_client(api_key, ssl_ca_certs)
    with Client(address, api_key, tls=ssl_ca_certs or False) as client:
        for question in _read_questions() if prompt is None else [prompt]:
            messages.append({"role": "user", "content": _check_utf8(question)})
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


def _check_utf8(text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise UserError("The message is not valid UTF-8.") from None
    return text


def _read_questions() -> Iterator[str]:
    is_terminal = sys.stdin.isatty()
    if isinstance(sys.stdin, io.TextIOWrapper):
        # Bad bytes are let through here, because `_check_utf8` has a clearer message for them.
        sys.stdin.reconfigure(errors="surrogateescape")
    if is_terminal:
        # Importing readline gives input() line editing.
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401
        print("Type a message. Ctrl-C stops an answer, and Ctrl-D leaves.")
    with contextlib.suppress(EOFError):
        while True:
            question = input("> " if is_terminal else "").strip()
            if question:
                yield question


def _print_answer(replies: Generator["GenerateReply", None, None], is_conversation: bool) -> str:
    """Prints an answer as it comes, and returns it. In a conversation, Ctrl-C stops only this."""
    answer = ""
    try:
        for reply in replies:
            answer += reply.text
            print(reply.reasoning, end="", file=sys.stderr, flush=True)
            print(reply.text, end="", flush=True)
    except KeyboardInterrupt:
        replies.close()
        print()
        if not is_conversation:
            raise
        return answer
    print()
    if sys.stderr.isatty():
        _print_summary(reply)
    return answer


def _print_summary(reply: "GenerateReply") -> None:
    from rich.console import Console

    usage = reply.usage
    trace = reply.trace
    parts = [f"{usage.prompt_tokens} prompt tokens", f"{usage.cached_tokens} cached"]
    if trace.transferred_tokens:
        parts.append(f"{trace.transferred_tokens} handed off over {trace.transport}")
    parts.append(f"{usage.completion_tokens} generated in {trace.timings_ms.decode / 1000:.1f} s")
    Console(stderr=True).print(", ".join(parts), style="dim", highlight=False)
