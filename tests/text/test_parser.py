"""The reasoning and tool-call parser, and the prompts that set it up."""

import json
from itertools import groupby
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.text.chat import ChatFormat
from splitserve.text.parser import AnswerParser, Part
from splitserve.text.template import ChatTemplate
from splitserve.text.tools import V3, V3_1, Tool
from tests.support.checkpoints import MARKERS, R1_TEMPLATE, TEMPLATE, V3_1_TEMPLATE

PUBLISHED = Path(__file__).parents[3] / "shared/data/templates"
forms = st.sampled_from([V3, V3_1])
# Beginnings of markers, which must be held back and then let go.
prose = st.lists(st.sampled_from(["a", " ", "\n", "<", "</thin", "<｜tool▁", "`", "狐"])).map(
    "".join
)
arguments = st.dictionaries(prose, prose, max_size=2).map(
    lambda d: json.dumps(d, ensure_ascii=False)
)


def parse(pieces, thinking, form):
    parser = AnswerParser(thinking, form)
    found = [piece for text in pieces for piece in parser.push(text)] + list(parser.rest())
    return [
        (part, "".join(text for _, text in run)) for part, run in groupby(found, lambda p: p[0])
    ]


def every_split(text):
    return [list(text), *([text[:at], text[at:]] for at in range(len(text) + 1))]


@given(forms, st.sampled_from(["open", "possible"]), prose, prose, st.lists(arguments, max_size=3))
def test_t3_an_answer_comes_apart_into_its_parts_at_every_split(
    form, thinking, thought, text, calls
):
    written = form.between_calls.join(form.call(f"f{i}", call) for i, call in enumerate(calls))
    answer = "<think>" * (thinking == "possible") + f"{thought}</think>{text}"
    answer += f"{form.calls_begin}{written}{form.calls_end}" * bool(calls)
    expected = [piece for piece in [(Part.REASONING, thought), (Part.TEXT, text)] if piece[1]]
    for i, call in enumerate(calls):
        expected += [(Part.NAME, f"f{i}"), (Part.ARGUMENTS, call), (Part.BETWEEN_CALLS, "")]
    assert all(parse(pieces, thinking, form) == expected for pieces in every_split(answer))


@given(
    forms,
    st.sampled_from(["open", "possible", "closed"]),
    st.lists(
        st.sampled_from([*MARKERS, V3.before_name, V3.after_name, "\n", "```", "x", "<"]),
        max_size=12,
    ),
)
def test_t3_so_does_nonsense_and_none_of_its_text_is_lost(form, thinking, words):
    whole = parse([text := "".join(words)], thinking, form)
    assert all(parse(pieces, thinking, form) == whole for pieces in every_split(text))
    assert "".join(piece for _, piece in whole).count("x") == text.count("x")


def test_t1_an_answer_cut_off_early_is_all_reasoning():
    assert parse(["so </thi"], "open", None) == [(Part.REASONING, "so </thi")]
    assert parse(["so </think>"], "closed", None) == [(Part.TEXT, "so </think>")]


def published(name):
    if not PUBLISHED.exists():
        pytest.skip("needs the published templates in ../shared/data")
    if name == "V3.1":
        return (PUBLISHED / "DeepSeek-V3.1.chat_template.jinja").read_text()
    return json.loads((PUBLISHED / "DeepSeek-V3.tokenizer_config.json").read_text())[
        "chat_template"
    ]


def chat_format(name):
    source = {"R1-like": R1_TEMPLATE, "V3.1-like": V3_1_TEMPLATE, "plain": TEMPLATE}.get(name)
    return ChatFormat(ChatTemplate(source or published(name), {"bos_token": "<bos>"}))


QUESTION = {"role": "user", "content": "What does this mean? <think>"}


@pytest.mark.parametrize(
    ("name", "form"), [("R1-like", V3), ("V3.1-like", V3_1), ("V3", V3), ("V3.1", V3_1)]
)
def test_t4_the_form_is_detected_and_history_is_encoded_once(name, form):
    chat, text = chat_format(name), '{"city": "東京"}'
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": text}}
    history = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]
    tools = [Tool("weather", "Looks outside.", {"type": "object"})]
    prompt = chat.render([*history, {"role": "tool", "content": "rain"}], tools, {}).text
    assert chat.tools is form and form.call("weather", text) in prompt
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
def test_t1_the_end_of_the_prompt_sets_the_state(name, variables, thinking):
    assert chat_format(name).render([QUESTION], [], variables).thinking == thinking


@pytest.mark.parametrize(("variables", "thinking"), [({}, "closed"), ({"thinking": True}, "open")])
def test_a_continued_turn_ends_the_prompt(variables, thinking):
    begun = {"role": "assistant", "content": "It means "}
    prompt = chat_format("V3.1").render([QUESTION, begun], [], variables, continues=True)
    assert prompt.text.endswith("think>It means ") and prompt.thinking == thinking


@pytest.mark.parametrize(
    "begun",
    [{"content": "<think>so</think>It is"}, {"reasoning_content": "so", "content": "It is"}],
)
@pytest.mark.parametrize("name", ["V3.1", "R1-like"])
def test_a_continued_turn_keeps_its_finished_reasoning(name, begun):
    messages = [QUESTION, {"role": "assistant"} | begun]
    prompt = chat_format(name).render(messages, [], {"thinking": True}, continues=True)
    assert prompt.text.endswith("<think>so</think>It is") and prompt.thinking == "closed"


def test_t4_a_template_that_wants_null_content_and_arguments_with_half_a_character():
    source = V3_1_TEMPLATE.replace("'' + m.content", "m.content or ''")
    source = source.replace("'tool_calls' in m", "m.content is none")
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": r'["\ud83d"]'}}
    chat = ChatFormat(ChatTemplate(source, {}))
    prompt = chat.render(
        [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}], [], {}
    )
    assert chat.tools is V3_1 and b"ud83d" in prompt.text.encode()
