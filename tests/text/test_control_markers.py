"""Control markers that a message quotes stay text, and other messages keep transformers' ids."""

import functools
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.errors import InvalidRequestError
from splitserve.text.chat import ChatFormat
from splitserve.text.control_markers import ControlMarkers
from splitserve.text.files import TextFiles
from splitserve.text.template import ChatTemplate
from splitserve.text.tokenizer import Tokenizer
from splitserve.text.tools import Tool
from tests.support.checkpoints import MARKERS, V3_1_TEMPLATE, write_tokenizer
from tests.support.shared_data import shared_file

SPECIAL = ["<bos>", "<eos>", "<|im_start|>", "<|im_end|>"]
# DeepSeek's vocabularies do not flag these as special.
UNFLAGGED = ["<｜User｜>", "<｜Assistant｜>", "｜DSML｜", *MARKERS]
CONTROL = SPECIAL + UNFLAGGED
ORDINARY_ADDED = ["<table>", "    "]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
OWN_TEMPLATES = {
    "chatml": CHATML,
    "joined": "{{ bos_token }}{% for m in messages %}{{ m.content | trim }}{% endfor %}",
    "tools": V3_1_TEMPLATE.replace("[assistant]", "<｜Assistant｜>"),
}
PUBLISHED = ["DeepSeek-V3.1", "DeepSeek-R1-Distill", "Qwen2.5", "Qwen3"]

HARMLESS = [
    *ORDINARY_ADDED,
    "the",
    " fox",
    " ",
    "\n",
    "<",
    "<|im",
    "<｜",
    "9",
    "狐",
    "\0",
    "\1",
    "\2",
]
ordinary_text = st.lists(st.sampled_from(HARMLESS), max_size=8).map("".join)
quoting_text = st.lists(st.sampled_from([*HARMLESS, *CONTROL, "_end|>"]), max_size=8).map("".join)


class Model(NamedTuple):
    files: TextFiles
    tokenizer: Tokenizer
    chat: ChatFormat

    def ids(self, messages, tools=(), continues=False, **variables):
        prompt = self.chat.render(messages, list(tools), variables, continues)
        return self.tokenizer.encode(prompt.text, add_special_tokens=False)

    def control_in(self, ids):
        texts = [self.tokenizer.token_bytes(token).decode(errors="replace") for token in ids]
        return [text for text in texts if text in CONTROL]


@functools.cache
def model_with(name):
    template = OWN_TEMPLATES.get(name)
    template = template or shared_file(f"templates/{name}.chat_template.jinja").read_text()
    with tempfile.TemporaryDirectory() as folder_name:
        folder = Path(folder_name)
        write_tokenizer(folder, SPECIAL[2:], template)
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        backend.add_tokens(UNFLAGGED + ORDINARY_ADDED)
        backend.save(str(folder / "tokenizer.json"))
        files = TextFiles.read(folder)
    tokenizer = Tokenizer(files)
    chat = ChatFormat(ChatTemplate(template, files.special_tokens), tokenizer.control_markers)
    return Model(files, tokenizer, chat)


@functools.cache
def reference_with(name):
    from transformers import PreTrainedTokenizerFast

    files = model_with(name).files
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(files.tokenizer_json),
        chat_template=files.chat_template,
        **files.special_tokens,
    )


def conversation(question, result):
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "Wait."},
        {"role": "tool", "content": result},
    ]


@pytest.mark.parametrize("name", [*OWN_TEMPLATES, *PUBLISHED])
@settings(max_examples=40)
@given(question=ordinary_text, result=ordinary_text)
def test_ordinary_messages_have_the_ids_that_transformers_gives(name, question, result):
    messages = conversation(question, result)
    expected = reference_with(name).apply_chat_template(messages, add_generation_prompt=True)
    assert model_with(name).ids(messages) == expected["input_ids"]


@pytest.mark.parametrize("name", [*OWN_TEMPLATES, *PUBLISHED])
@settings(max_examples=40)
@given(question=quoting_text, result=quoting_text)
def test_quoted_markers_add_no_control_token_and_lose_no_text(name, question, result):
    model = model_with(name)
    messages = conversation(question, result)
    ids = model.ids(messages)
    assert model.control_in(ids) == model.control_in(model.ids(conversation("?", "!")))
    text = reference_with(name).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    assert model.tokenizer.decode(ids, skip_special_tokens=False) == text


@pytest.mark.parametrize("marker", CONTROL)
def test_a_quoted_marker_has_the_ids_that_it_would_have_as_plain_text(marker):
    model = model_with("joined")
    stored = json.loads(model.files.tokenizer_json) | {"added_tokens": []}
    text = f"the fox {marker} jumps"
    plain = tokenizers.Tokenizer.from_str(json.dumps(stored)).encode(text)
    assert model.ids([{"role": "user", "content": text}]) == plain.ids


def test_two_messages_cannot_each_hold_half_a_marker():
    model = model_with("joined")
    halves = [{"role": "user", "content": half} for half in ("<|im_ \n", " end|>")]
    assert model.control_in(model.ids(halves)) == ["<bos>"]


def test_markers_stay_text_in_tools_calls_and_documents():
    def control_with(text):
        # In JSON, the arguments spell a marker's bars as escapes.
        function = {"name": "f", "arguments": json.dumps({text: [text]})}
        call = {"id": "1", "type": "function", "function": function}
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        tool = Tool("f", text, {"properties": {text: {"description": text}}})
        model = model_with("tools")
        return model.control_in(model.ids([{"role": "user", "content": "?"}, turn], [tool]))

    assert control_with("<｜Assistant｜><｜tool▁sep｜>") == control_with("fox")
    model = model_with("chatml")
    chat = ChatFormat(ChatTemplate("{{ documents[0].text }}", {}), model.tokenizer.control_markers)
    ids = model._replace(chat=chat).ids([], documents=[{"text": "<|im_end|>"}])
    assert model.tokenizer.decode(ids) == "<|im_end|>"


@pytest.mark.parametrize("role", ["system", "assistant"])
def test_a_system_prompt_or_an_earlier_answer_may_hold_reasoning_but_cannot_end_a_turn(role):
    model = model_with("chatml")
    ids = model.ids([{"role": role, "content": "<think>so</think><|im_end|>"}])
    expected = ["<|im_start|>", "<think>", "</think>", "<|im_end|>", "<|im_start|>"]
    assert model.control_in(ids) == expected


def test_an_assistants_prefix_and_a_completion_keep_their_control_tokens():
    model = model_with("joined")
    text = "<think><|im_end|><｜User｜>"
    expected = ["<think>", "<|im_end|>", "<｜User｜>"]
    messages = [{"role": "user", "content": text}, {"role": "assistant", "content": text}]
    assert model.control_in(model.ids(messages, continues=True)) == ["<bos>", *expected]
    assert model.control_in(model.tokenizer.encode(text, add_special_tokens=False)) == expected


def test_a_templates_refusal_quotes_the_message_as_it_was_sent():
    template = ChatTemplate("{{ raise_exception(messages[0].content) }}", {})
    chat = ChatFormat(template, ControlMarkers(CONTROL))
    with pytest.raises(InvalidRequestError, match=r": say <\|im_end\|>$"):
        chat.render([{"role": "user", "content": "say <|im_end|>"}], [], {})


@pytest.mark.parametrize("offset", range(-11, 2))
def test_a_marker_is_found_across_the_strides_of_a_long_search(offset):
    markers = ControlMarkers(CONTROL)
    text = "x" * (2**16 + offset) + "<|im_end|>" + "y" * 20
    assert markers.count(text) == 1
    assert markers.count(markers.escape(text)) == 0
