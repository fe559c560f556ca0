"""Every limit on a request's size, for HTTP and gRPC alike. docs/api.md lists them all.

Each is above what real clients send, and low enough that the largest request costs a service
little memory and never holds its GIL for long.
"""

from typing import NamedTuple

from splitserve.errors import InvalidRequestError

_KIB = 1 << 10
_MIB = 1 << 20


class Limit(NamedTuple):
    # This is worded to begin a sentence.
    what: str
    most: int

    def check(self, amount: int) -> None:
        if amount > self.most:
            raise InvalidRequestError(self.refusal)

    @property
    def refusal(self) -> str:
        return f"{self.what} must be at most {self.most:,}."


class RunningTotal:
    """Holds to a limit an amount that is found a part at a time."""

    def __init__(self, limit: Limit) -> None:
        self._limit = limit
        self._total = 0

    def add(self, amount: int) -> None:
        self._total += amount
        self._limit.check(self._total)


# These are checked before a request is parsed.
HEAD_BYTES = Limit("The size of the URL and headers in bytes", 64 * _KIB)
BODY_BYTES = Limit("The size of the body in bytes", 32 * _MIB)
JSON_VALUES = Limit("The number of JSON values, such as token ids,", 1_500_000)
JSON_STRINGS = Limit("The number of JSON strings and keys", 600_000)
JSON_CONTAINERS = Limit("The number of JSON objects and arrays, such as messages,", 200_000)
GRPC_BYTES = Limit("The size of a gRPC request in bytes", 32 * _MIB)
GRPC_FIELDS = Limit("The number of fields in a gRPC request, such as messages,", 400_000)

# These limit the prompts.
TEXT_BYTES = Limit("The size of the prompts or messages in bytes", 16 * _MIB)
PROMPT_LIST_BYTES = Limit("The size of a list of prompts in bytes", 4 * _MIB)
RESUMED_TOKENS = Limit("The number of tokens in resume", 1 << 20)
TOKEN_IDS = Limit("The number of token ids", 1 << 20)
MESSAGES = Limit("The number of messages", 20_000)
CONTENT_PARTS = Limit("The number of content parts in all messages", 40_000)
TOOL_CALLS = Limit("The number of tool_calls in all messages", 20_000)
ARGUMENTS_BYTES = Limit("The size of a tool call's arguments in bytes", 2 * _MIB)
QUOTED_MARKERS = Limit("The number of control markers that messages and tools quote", 100_000)
TOKENIZED_BYTES = Limit("The size of a text to tokenize in bytes", 4 * _MIB)
DETOKENIZED_BYTES = Limit("The size of a detokenized text in bytes", 16 * _MIB)

# These limit the settings.
TOOLS = Limit("The number of tools", 1024)
TOOLS_BYTES = Limit("The size of all tools in bytes", 2 * _MIB)
SCHEMA_BYTES = Limit("The size of a schema or of chat_template_kwargs in bytes", 256 * _KIB)
SCHEMA_DEPTH = Limit("The depth to which a schema or chat_template_kwargs is nested", 64)
LABEL_LENGTH = Limit("The length of model, cache_salt, tool_choice and required_tool", 4096)
STOPS = Limit("The number of stop strings", 64)
STOP_LENGTH = Limit("The length of a stop string", 1024)
STOP_TOKENS = Limit("The number of stop_token_ids", 1024)
LOGIT_BIASES = Limit("The number of tokens in logit_bias", 300_000)
ALLOWED_TOKENS = Limit("The number of allowed_token_ids", 300_000)
BAD_WORDS = Limit("The number of bad_words", 1024)
BAD_WORD_LENGTH = Limit("The length of one of bad_words", 128)
TEXT_FORMAT_BYTES = Limit("The size of all regexes, grammars and choices in bytes", 64 * _KIB)
LOGPROBS = Limit("logprobs", 20)

# These limit the answers, and what each of them repeats.
ANSWERS = Limit("n", 128)
RESUMED_ANSWERS = Limit("The number of answers in resume", ANSWERS.most)
ALL_ANSWERS = Limit("The number of prompts times n", 512)
ALL_PROMPT_TOKENS = Limit("The number of prompt tokens times n", 1 << 22)
ALL_PROMPT_BYTES = Limit("The size of a list of prompts in bytes, times n,", 16 * _MIB)
ALL_ANSWER_TOKENS = Limit("max_tokens times the number of answers", 1 << 24)
ECHO_LOGPROBS = Limit("With echo, one prompt's tokens times (logprobs + 1)", 1 << 19)
ALL_ECHO_LOGPROBS = Limit("With echo, all prompts' tokens times n times (logprobs + 1)", 1 << 21)
ALL_GRAMMAR_BYTES = Limit(
    "The size of the schema or required tools in bytes, times the number of answers,", 4 * _MIB
)
ALL_SETTINGS_BYTES = Limit(
    "The size of a list of prompts' settings in bytes, times their number,", 4 * _MIB
)
# This alone is found only while the answers are made.
WHOLE_REPLY_BYTES = Limit("The size in bytes of answers that are not streamed", 64 * _MIB)
