"""The reasoning and tool-call parser, and the prompts that set it up."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.text.chat import ChatFormat
from splitserve.text.parser import AnswerPart
from splitserve.text.template import ChatTemplate
from splitserve.text.tools import V3, V3_1, Tool
from tests.support.checkpoints import MARKERS, R1_TEMPLATE, TEMPLATE, V3_1_TEMPLATE
from tests.support.shared_data import shared_file
from tests.text.parsing import every_split, parse

SMALL_TEMPLATES = {"R1-like": R1_TEMPLATE, "V3.1-like": V3_1_TEMPLATE, "plain": TEMPLATE}
QUESTION = {"role": "user", "content": "What does this mean? <think>"}

# Some of these begin a marker, so the parser must hold them back and then let them go.
FRAGMENTS = ["a", " ", "\n", "<", "</thin", "<｜tool▁", "`", "狐"]
NONSENSE = [*MARKERS, V3.before_name, V3.after_name, "\n", "```", "x", "<"]

forms = st.sampled_from([V3, V3_1])
prose = st.lists(st.sampled_from(FRAGMENTS)).map("".join)
json_objects = st.dictionaries(prose, prose, max_size=2).map(
    lambda value: json.dumps(value, ensure_ascii=False)
)


@given(
    form=forms,
    thinking=st.sampled_from(["open", "possible"]),
    reasoning=prose,
    text=prose,
    calls=st.lists(json_objects, max_size=3),
)
def test_an_answer_comes_apart_into_its_parts_at_every_split(
    form, thinking, reasoning, text, calls
):
    answer = f"{reasoning}</think>{text}"
    if thinking == "possible":
        answer = f"<think>{answer}"
    expected = []
    if reasoning:
        expected.append((AnswerPart.REASONING, reasoning))
    if text:
        expected.append((AnswerPart.TEXT, text))
    written_calls = []
    for index, arguments in enumerate(calls):
        name = f"f{index}"
        written_calls.append(form.call(name, arguments))
        expected += [
            (AnswerPart.NAME, name),
            (AnswerPart.ARGUMENTS, arguments),
            (AnswerPart.BETWEEN_CALLS, ""),
        ]
    if calls:
        answer += form.calls_begin + form.between_calls.join(written_calls) + form.calls_end

    for chunks in every_split(answer):
        assert parse(chunks, thinking, form) == expected


@given(
    form=forms,
    thinking=st.sampled_from(["open", "possible", "closed"]),
    words=st.lists(st.sampled_from(NONSENSE), max_size=12),
)
def test_nonsense_parses_alike_at_every_split_and_loses_no_text(form, thinking, words):
    answer = "".join(words)
    whole = parse([answer], thinking, form)
    for chunks in every_split(answer):
        assert parse(chunks, thinking, form) == whole
    assert "".join(text for _, text in whole).count("x") == answer.count("x")


def test_an_answer_cut_off_early_is_all_reasoning():
    assert parse(["so </thi"], "open", None) == [(AnswerPart.REASONING, "so </thi")]
    assert parse(["so </think>"], "closed", None) == [(AnswerPart.TEXT, "so </think>")]


def template_source(name):
    if name == "V3.1":
        return shared_file("templates/DeepSeek-V3.1.chat_template.jinja").read_text()
    if name == "V3":
        path = shared_file("templates/DeepSeek-V3.tokenizer_config.json")
        return json.loads(path.read_text())["chat_template"]
    return SMALL_TEMPLATES[name]


def chat_format(name):
    return ChatFormat(ChatTemplate(template_source(name), {"bos_token": "<bos>"}))


@pytest.mark.parametrize(
    ("name", "form"), [("R1-like", V3), ("V3.1-like", V3_1), ("V3", V3), ("V3.1", V3_1)]
)
def test_the_tool_format_is_detected_and_history_is_encoded_once(name, form):
    chat = chat_format(name)
    arguments = '{"city": "東京"}'
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    history = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]
    tools = [Tool("weather", "Looks outside.", {"type": "object"})]
    prompt = chat.render([*history, {"role": "tool", "content": "rain"}], tools, {}).text
    assert chat.tools is form
    assert form.call("weather", arguments) in prompt
    assert prompt.count("東京") == prompt.count("Looks outside.") == prompt.count("<bos>") == 1


@pytest.mark.parametrize(
    ("name", "variables", "thinking"),
    [
        ("R1-like", {}, "open"),
        ("plain", {}, "closed"),
        ("V3", {}, "possible"),
        ("V3.1", {}, "closed"),
        ("V3.1", {"thinking": True}, "open"),
    ],
)
def test_the_end_of_the_prompt_says_whether_the_answer_begins_in_reasoning(
    name, variables, thinking
):
    assert chat_format(name).render([QUESTION], [], variables).thinking == thinking


@pytest.mark.parametrize(("variables", "thinking"), [({}, "closed"), ({"thinking": True}, "open")])
def test_a_continued_turn_ends_the_prompt(variables, thinking):
    last_message = {"role": "assistant", "content": "It means "}
    prompt = chat_format("V3.1").render([QUESTION, last_message], [], variables, continues=True)
    assert prompt.text.endswith("think>It means ")
    assert prompt.thinking == thinking


@pytest.mark.parametrize(
    "last_message",
    [{"content": "<think>so</think>It is"}, {"reasoning_content": "so", "content": "It is"}],
)
@pytest.mark.parametrize("name", ["V3.1", "R1-like"])
def test_a_continued_turn_keeps_its_finished_reasoning(name, last_message):
    messages = [QUESTION, {"role": "assistant"} | last_message]
    prompt = chat_format(name).render(messages, [], {"thinking": True}, continues=True)
    assert prompt.text.endswith("<think>so</think>It is")
    assert prompt.thinking == "closed"


def test_a_template_that_wants_null_content_gets_it_even_with_half_a_character_in_a_call():
    source = V3_1_TEMPLATE.replace("'' + m.content", "m.content or ''")
    source = source.replace("'tool_calls' in m", "m.content is none")
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": r'["\ud83d"]'}}
    chat = ChatFormat(ChatTemplate(source, {}))
    history = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]
    prompt = chat.render(history, [], {})
    assert chat.tools is V3_1
    assert b"ud83d" in prompt.text.encode()
