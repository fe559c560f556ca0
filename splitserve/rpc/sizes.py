"""Holds a request to the limits that need no model. Counts are checked before elements are."""

from splitserve.rpc import limits
from splitserve.v1.router_pb2 import GenerateRequest

# JSON is counted this much at a time, so that other threads get the GIL in between.
_SLICE_BYTES = 128 << 10


def check_counts(request: GenerateRequest) -> None:
    """This looks at no element, so it takes no time however large the request is."""
    limits.ANSWERS.check(request.n)
    limits.LOGPROBS.check(request.logprobs)
    limits.TOKEN_IDS.check(len(request.prompt_token_ids))
    limits.LOGIT_BIASES.check(len(request.logit_bias))
    limits.STOP_TOKENS.check(len(request.stop_token_ids))
    limits.ALLOWED_TOKENS.check(len(request.allowed_token_ids))
    limits.BAD_WORDS.check(len(request.bad_words))
    limits.STOPS.check(len(request.stop))
    limits.TOOLS.check(len(request.tools))
    limits.MESSAGES.check(len(request.messages))
    limits.RESUMED_ANSWERS.check(len(request.resume.answers))


def check_sizes(request: GenerateRequest) -> None:
    check_counts(request)
    answers = request.resume.answers.values()
    limits.RESUMED_TOKENS.check(sum(len(answer.token_ids) for answer in answers))
    limits.TOOL_CALLS.check(sum(len(message.tool_calls) for message in request.messages))

    for label in (request.model, request.cache_salt, request.tool_choice, request.required_tool):
        limits.LABEL_LENGTH.check(len(label))
    for stop in request.stop:
        limits.STOP_LENGTH.check(len(stop))
    for word in request.bad_words:
        limits.BAD_WORD_LENGTH.check(len(word))
    limits.CONTENT_PARTS.check(sum(len(message.part_breaks) for message in request.messages))
    formats = [request.text_format, *(tool.input_format for tool in request.tools)]
    limits.TEXT_FORMAT_BYTES.check(sum(each.ByteSize() for each in formats))
    limits.TOOLS_BYTES.check(sum(tool.ByteSize() for tool in request.tools))
    messages_bytes = sum(message.ByteSize() for message in request.messages)
    limits.TEXT_BYTES.check(
        messages_bytes + len(request.prompt.encode()) + len(request.suffix.encode())
    )
    _check_arguments(request)


def check_answer_products(
    settings: GenerateRequest, prompt_tokens: int, answers: int, prompts: int
) -> None:
    """Limits what each prompt's `answers` repeat. `prompt_tokens` counts those of all prompts."""
    limits.ALL_ANSWERS.check(prompts * answers)
    limits.ALL_PROMPT_TOKENS.check(prompt_tokens * answers)
    limits.ALL_ANSWER_TOKENS.check(settings.max_tokens * prompts * answers)
    limits.ALL_GRAMMAR_BYTES.check(_grammar_bytes(settings) * prompts * answers)
    alternatives = scored_alternatives(settings)
    if alternatives is not None:
        limits.ALL_ECHO_LOGPROBS.check(prompt_tokens * answers * (alternatives + 1))


def scored_alternatives(request: GenerateRequest) -> int | None:
    """How many alternatives each of the prompt's tokens gets, or None if it is not scored."""
    if not request.echo:
        return None
    if request.HasField("prompt_logprobs"):
        return request.prompt_logprobs if request.prompt_logprobs >= 0 else None
    return request.logprobs if request.HasField("logprobs") else None


def _grammar_bytes(request: GenerateRequest) -> int:
    """The size of the schemas and formats that each answer's grammar is built from."""
    format_bytes = len(request.json_schema) + request.text_format.ByteSize()
    if request.required_tool:
        tools = [tool for tool in request.tools if tool.name == request.required_tool]
    elif request.tool_choice == "required" or format_bytes:
        tools = list(request.tools)
    else:
        tools = [tool for tool in request.tools if tool.strict or tool.HasField("input_format")]
    return format_bytes + sum(
        len(tool.parameters_json) + tool.input_format.ByteSize() for tool in tools
    )


def _check_arguments(request: GenerateRequest) -> None:
    """Tool calls' arguments are JSON within strings, which some chat templates need parsed."""
    counts = JsonCounts()
    for message in request.messages:
        for call in message.tool_calls:
            arguments = call.arguments.encode()
            limits.ARGUMENTS_BYTES.check(len(arguments))
            counts.add(arguments)


class JsonCounts:
    """Counts what parsing would build of some JSON texts, and refuses them past the limits."""

    def __init__(self) -> None:
        self._values = 0
        self._quotes = 0
        self._containers = 0

    def add(self, text: bytes | bytearray) -> None:
        is_in_string = False
        unfinished_escape = b""
        for start in range(0, len(text), _SLICE_BYTES):
            piece = unfinished_escape + text[start : start + _SLICE_BYTES]
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            unfinished_escape = b"\\" if piece.endswith(b"\\") else b""
            between_quotes = piece.split(b'"')
            outside_strings = between_quotes[1::2] if is_in_string else between_quotes[::2]
            quotes = len(between_quotes) - 1
            if quotes % 2:
                is_in_string = not is_in_string
            self._count(b"".join(outside_strings), quotes)

    def _count(self, structure: bytes, quotes: int) -> None:
        containers = structure.count(b"{") + structure.count(b"[")
        self._containers += containers
        self._quotes += quotes
        # Each value follows a comma, or is the first in its container.
        self._values += structure.count(b",") + containers
        limits.JSON_CONTAINERS.check(self._containers)
        limits.JSON_STRINGS.check(self._quotes // 2)
        limits.JSON_VALUES.check(self._values)
