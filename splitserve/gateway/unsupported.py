"""The request fields that would change the answer, and that splitserve lacks.

They are refused, so that none is ignored in silence. docs/from-vllm.md is made from these tables.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Unsupported(NamedTuple):
    # This is a sentence that says what to do instead.
    advice: str
    # These values ask for nothing, and are accepted. So are null and an empty list or object.
    harmless: tuple[Any, ...] = ()


Table = Mapping[str, Unsupported]

_TEXT_ONLY = Unsupported("The models here read and write only text.", harmless=(["text"],))
_NO_HOSTED_TOOLS = Unsupported("Run the tool in the client, and describe it in tools.")
_NO_PROCESSORS = Unsupported("Use logit_bias, bad_words or structured_outputs.")
_NO_STORE = Unsupported(
    "Nothing is stored here, so send the whole conversation as input.", harmless=(False,)
)

EVERY_API: Table = {
    "functions": Unsupported("Use tools."),
    "function_call": Unsupported("Use tools and tool_choice.", harmless=("none",)),
    "audio": _TEXT_ONLY,
    "modalities": _TEXT_ONLY,
    "web_search_options": _NO_HOSTED_TOOLS,
    "moderation": Unsupported("Moderate the text in the client."),
    "prediction": Unsupported("Start the server with --speculative-method lookup."),
    "prompt_embeds": Unsupported("Send text or token ids."),
    "input_ids": Unsupported("Send token ids as the prompt of /v1/completions."),
    "best_of": Unsupported("Ask for n answers with logprobs, and choose one.", harmless=(1,)),
    "use_beam_search": Unsupported("Sample n answers.", harmless=(False,)),
    "logits_processors": _NO_PROCESSORS,
    "custom_logit_processor": _NO_PROCESSORS,
    "vllm_xargs": _NO_PROCESSORS,
    "logprob_token_ids": Unsupported("Score each token as the end of a prompt, with echo."),
    "repetition_detection": Unsupported("Use repetition_penalty and max_tokens."),
    "stop_regex": Unsupported("Use stop, or a regex in structured_outputs."),
    "structural_tag": Unsupported("Use tools with strict, or a grammar in structured_outputs."),
    "guided_whitespace_pattern": Unsupported("JSON is always written on one line."),
    "chat_template": Unsupported("Start the server with --chat-template."),
    "documents": Unsupported("Put them in chat_template_kwargs."),
    "task": Unsupported("Write V4's task token into the prompt of /v1/completions."),
    "separate_reasoning": Unsupported("Reasoning always comes apart from the answer.", (True,)),
    "lora_path": Unsupported("Merge the adapter into the weights."),
    "session_params": Unsupported("Send the whole conversation; its prefix is cached."),
    "kv_transfer_params": Unsupported("The router arranges hand-offs, so no proxy is needed."),
    "watermarking": Unsupported("Answers carry no watermark.", harmless=(False,)),
    "watermark": Unsupported("Answers carry no watermark.", harmless=(False,)),
}
STRUCTURED_OUTPUTS: Table = {
    "structural_tag": EVERY_API["structural_tag"],
    "whitespace_pattern": EVERY_API["guided_whitespace_pattern"],
    "disable_additional_properties": Unsupported(
        "Set additionalProperties to false in the schema.", harmless=(False,)
    ),
}
MESSAGES: Table = {
    "mcp_servers": _NO_HOSTED_TOOLS,
    "container": _NO_HOSTED_TOOLS,
    "thread": Unsupported("Nothing is stored here, so send the whole conversation as messages."),
}
RESPONSES: Table = {
    "previous_response_id": _NO_STORE,
    "conversation": _NO_STORE,
    "prompt": _NO_STORE,
    "background": _NO_STORE,
    "top_logprobs": Unsupported("Use /v1/chat/completions.", harmless=(0,)),
}


def refuse_unsupported(fields: Mapping[str, Any], table: Table) -> None:
    """Raises one ValueError that names every such field. Null ones must have been dropped."""
    refusals = [
        f"{name} is not supported. {entry.advice}"
        for name, entry in table.items()
        if name in fields and fields[name] not in ([], {}, *entry.harmless)
    ]
    if refusals:
        raise ValueError(" ".join(refusals).removesuffix("."))
