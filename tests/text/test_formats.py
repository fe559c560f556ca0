"""The prompts, calls and grammars of Kimi-K2, Hermes, DeepSeek-V3.2 and V4."""

import json
import random
from functools import partial

import jsonschema
import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher

from splitserve.decode.guide import Vocabulary
from splitserve.text.chat import ChatFormat
from splitserve.text.dsml import MARK, VALUE_END
from splitserve.text.files import TextFiles
from splitserve.text.grammar import Grammar
from splitserve.text.parser import AnswerParser, AnswerPart
from splitserve.text.template import ChatTemplate
from splitserve.text.tools import GLM, HERMES, KIMI_K2, V3, V3_1, V3_2, V4, Tool
from tests.support.chat_models import KIMI_TEMPLATE, published_template
from tests.support.checkpoints import EOS, write_tokenizer
from tests.text.parsing import every_split, parse

TOOLS = [Tool("go", "Travels.", {"type": "object"})]

FRAGMENTS = ["a", " ", "\n", '"', "\\", "{", "</", "</｜DSML", "狐"]
STRING_BEGIN = V4.tags.value_begin("a", is_string=True)
JSON_BEGIN = V4.tags.value_begin("a", is_string=False)
# This opens a V4 call to the tool named f.
OPENING = f'{V4.calls_begin}\n{V4.before_name}f">\n'
TAGS = [
    V4.tags.value_begin("x", is_string=True),
    V4.tags.value_begin("x", is_string=False),
    VALUE_END,
    *V4.endings,
    V4.calls_end,
    V4.before_name,
    V4.after_name,
    V4.calls_begin,
    f'<{MARK}parameter name="x',
]

prose = st.lists(st.sampled_from(FRAGMENTS)).map("".join)
values = prose | st.none() | st.booleans() | st.integers() | st.lists(prose, max_size=2)
objects = st.dictionaries(st.text("a狐\\ ", max_size=3), values, max_size=3)


def as_json(value):
    return json.dumps(value, ensure_ascii=False)


@given(
    form=st.sampled_from([V3_2, V4, KIMI_K2, HERMES]),
    text=prose,
    calls=st.lists(objects, min_size=1, max_size=2),
)
def test_calls_become_json_at_every_split(form, text, calls):
    # The name ends as one of Kimi's call ids does, and must still come through whole.
    name = "f.g:1"
    written = form.calls(*(form.call(name, as_json(call)) for call in calls))
    expected = [(AnswerPart.TEXT, text)] if text else []
    for call in calls:
        expected += [
            (AnswerPart.NAME, name),
            (AnswerPart.ARGUMENTS, as_json(call)),
            (AnswerPart.BETWEEN_CALLS, ""),
        ]
    for chunks in every_split(text + form.lead + written):
        assert parse(chunks, "closed", form) == expected


@given(st.lists(st.sampled_from([*TAGS, "x", "x", "{", "1", "\n", " "]), max_size=10))
def test_no_text_is_lost_from_nonsense_or_a_cut_off(words):
    answer = OPENING + "".join(words)
    whole = parse([answer], "closed", V4)
    for chunks in every_split(answer):
        assert parse(chunks, "closed", V4) == whole
    assert "".join(text for _, text in whole).count("x") == answer.count("x")


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        (f"{JSON_BEGIN}NaN{VALUE_END}{V4.endings[0]}", '{"a": "NaN"}'),
        (f"{STRING_BEGIN}unclosed{V4.endings[0]}", '{"a": "unclosed"}'),
        (f'{{"a": 1}}\n{V4.endings[0]}', '{"a": 1}'),
        (f"{JSON_BEGIN}[1, ", '{"a": [1,'),
        (f"{STRING_BEGIN}cut</", '{"a": "cut</'),
    ],
)
def test_a_careless_call_is_json_and_a_cut_one_is_not(body, arguments):
    assert parse([OPENING + body], "closed", V4)[1] == (AnswerPart.ARGUMENTS, arguments)


def test_a_string_streams_before_it_ends():
    pieces = AnswerParser("closed", V4).push(f"{OPENING}{STRING_BEGIN}so far")
    assert "".join(text for _, text in pieces) == 'f{"a": "so far'


def chat_format(folder, model_type, template=""):
    write_tokenizer(folder, template=template)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    files = TextFiles.read(folder)
    return ChatFormat(ChatTemplate(files.chat_template, files.special_tokens))


def says(role, content, **fields):
    return {"role": role, "content": content} | fields


def calling(*calls, **fields):
    """An assistant's turn. Each call is its id, the tool's name and the arguments."""
    tool_calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id, name, arguments in calls
    ]
    return says("assistant", "", tool_calls=tool_calls, **fields)


@pytest.mark.parametrize(
    ("call_ids", "result_ids", "answered_calls"),
    [
        (["a", "b"], ["b", "a"], (1, 0)),
        (["a", "a"], ["a", "a"], (0, 1)),
        (["", ""], ["", ""], (0, 1)),
        (["a", "b"], ["?", "b"], (0, 1)),
    ],
)
def test_kimi_sees_its_own_ids_whatever_the_clients_are(
    tmp_path, call_ids, result_ids, answered_calls
):
    chat = chat_format(tmp_path, "kimi_k2", KIMI_TEMPLATE)
    turn = [calling(*((call_id, "go", "{}") for call_id in call_ids))]
    turn += [says("tool", "r", tool_call_id=result_id) for result_id in result_ids]
    prompt = chat.render([says("user", "?"), *turn, *turn], TOOLS, {}).text
    assert chat.tools is KIMI_K2
    assert prompt.count("Travels.") == 1
    for number in range(4):
        assert prompt.count(f"begin|>functions.go:{number}<|") == 1
    # The second turn's calls have the numbers 2 and 3.
    assert prompt.endswith("".join(f"[toolfunctions.go:{2 + index}]r" for index in answered_calls))


HISTORY = [
    says("system", "S"),
    says("user", "Q1"),
    says("assistant", "A1", reasoning_content="R1"),
    says("user", "Q2"),
    calling(("a", "go", '{"to": "東京", "n": [1]}'), ("b", "stay", ""), reasoning_content="R2"),
    says("tool", "B", tool_call_id="b"),
    says("tool", "A", tool_call_id="a"),
]
INVOKES = """
<｜DSML｜invoke name="go">
<｜DSML｜parameter name="to" string="true">東京</｜DSML｜parameter>
<｜DSML｜parameter name="n" string="false">[1]</｜DSML｜parameter>
</｜DSML｜invoke>
<｜DSML｜invoke name="stay">

</｜DSML｜invoke>
"""
# V4 leaves no blank line in a call that has no arguments.
V4_INVOKES = INVOKES.replace("\n\n", "\n")
TURNS = {
    "deepseek_v32": (
        "<｜User｜>Q1<｜Assistant｜></think>A1<eos><｜User｜>Q2<｜Assistant｜><think>R2</think>\n\n"
        f"<｜DSML｜function_calls>{INVOKES}</｜DSML｜function_calls><eos>\n\n<function_results>\n"
        "<result>A</result>\n<result>B</result>\n</function_results>\n\n<think>"
    ),
    "deepseek_v4": (
        "<｜User｜>Q1<｜Assistant｜><think>R1</think>A1<eos><｜User｜>Q2<｜Assistant｜><think>R2"
        f"</think>\n\n<｜DSML｜tool_calls>{V4_INVOKES}</｜DSML｜tool_calls><eos><｜User｜>"
        "<tool_result>A</tool_result>\n\n<tool_result>B</tool_result><｜Assistant｜><think>"
    ),
}
FIRST_TURN = "<bos>S<｜User｜>Q1<｜Assistant｜>"


@pytest.mark.parametrize(("model_type", "form"), [("deepseek_v32", V3_2), ("deepseek_v4", V4)])
@pytest.mark.parametrize("switch", ["thinking", "enable_thinking"])
def test_a_built_in_template_writes_tools_calls_and_reasoning(tmp_path, model_type, form, switch):
    chat = chat_format(tmp_path, model_type)
    assert chat.tools is form
    expected = f"<bos>S\n\n{form.instructions(TOOLS)}{TURNS[model_type]}"
    assert chat.render(HISTORY, TOOLS, {switch: True}) == (expected, "open")


@pytest.mark.parametrize("model_type", TURNS)
def test_a_built_in_template_does_not_reason_unless_asked(tmp_path, model_type):
    prompt = chat_format(tmp_path, model_type).render(HISTORY, TOOLS, {})
    assert prompt.thinking == "closed"
    assert "<think>" not in prompt.text
    assert "R2" not in prompt.text


@pytest.mark.parametrize("model_type", TURNS)
def test_a_built_in_template_drops_old_reasoning_but_not_a_continued_turns(tmp_path, model_type):
    chat = chat_format(tmp_path, model_type)
    dropped = chat.render(HISTORY[:4], [], {"thinking": True}).text
    assert dropped == f"{FIRST_TURN}</think>A1<eos><｜User｜>Q2<｜Assistant｜><think>"
    continued = chat.render(HISTORY[:3], [], {"thinking": True}, continues=True)
    assert continued == (f"{FIRST_TURN}<think>R1</think>A1", "closed")


@pytest.mark.parametrize("model_type", TURNS)
def test_a_built_in_template_keeps_arguments_that_were_cut_off(tmp_path, model_type):
    prompt = chat_format(tmp_path, model_type).render([calling(("a", "go", '{"cut'))], [], {})
    assert '{"cut' in prompt.text


@pytest.mark.parametrize("model_type", TURNS)
def test_a_checkpoints_own_template_replaces_the_built_in_one(tmp_path, model_type):
    assert chat_format(tmp_path, model_type, "its own").render(HISTORY, [], {}).text == "its own"


@pytest.mark.parametrize(
    ("model_type", "template", "form", "reasons"),
    [
        ("deepseek_v3", "DeepSeek-V3.tokenizer_config.json", V3, False),
        ("deepseek_v3", "DeepSeek-V3.1.chat_template.jinja", V3_1, False),
        ("kimi_k2", "Kimi-K2.chat_template.jinja", KIMI_K2, False),
        ("qwen2", "Qwen2.5.chat_template.jinja", HERMES, False),
        ("deepseek_v32", None, V3_2, False),
        ("deepseek_v32", None, V3_2, True),
        ("deepseek_v4", None, V4, False),
        ("deepseek_v4", None, V4, True),
    ],
)
def test_the_turn_after_a_tool_call_begins_with_the_prompt_and_its_answer(
    tmp_path, model_type, template, form, reasons
):
    """Otherwise a resent answer would miss the prefix cache."""
    chat = chat_format(tmp_path, model_type, published_template(template) if template else "")
    question = [says("user", "Where to?")]
    variables = {"thinking": reasons}
    prompt = chat.render(question, TOOLS, variables)
    answer = "I must travel.</think>" if reasons else ""
    lead = "" if form is HERMES else form.lead
    answer += lead + form.calls(form.call("go", '{"to": "東京", "by": ["rail", 2]}'))

    parts = dict(parse([answer], prompt.thinking, chat.tools))
    resent = calling(
        ("call_1", parts[AnswerPart.NAME], parts[AnswerPart.ARGUMENTS]),
        reasoning_content=parts.get(AnswerPart.REASONING, ""),
    )
    history = [*question, resent, says("tool", "Done.", tool_call_id="call_1")]
    expected = prompt.text + answer
    assert chat.render(history, TOOLS, variables).text[: len(expected)] == expected


# DSML writes this schema's properties as a tag each.
SEPARABLE = {
    "properties": {
        "text": {"type": "string", "description": "Any."},
        "short": {"type": ["string", "null"]},
        "unit": {"enum": ["", "c", "c<"]},
        "sized": {"anyOf": [{"type": "string", "minLength": 2, "maxLength": 3}, {"const": 1}]},
        "code": {"type": "string", "pattern": "^[ab]{2}$"},
        "days": {"$ref": "#/$defs/days"},
    },
    "required": ["unit", "sized", "days"],
    "additionalProperties": False,
    "$defs": {"days": {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2}},
}
ONLY_A = {"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
SCHEMAS = {"go": SEPARABLE, "go:1": {"anyOf": [ONLY_A]}, "stay": {"additionalProperties": False}}


@pytest.fixture
def schemas():
    return SCHEMAS


@pytest.fixture(params=["special", "added", "spelt out"])
def marker_kind(request):
    """A vocabulary has a format's markers as special tokens, as ordinary ones, or not at all."""
    return request.param


@pytest.fixture(
    params=[V3_2, V4, KIMI_K2, HERMES, GLM], ids=["V3.2", "V4", "Kimi", "Hermes", "GLM"]
)
def guided(request, marker_kind, schemas, tmp_path):
    """A tool format, a tokenizer, and a matcher for calls to the tools of `schemas`."""
    form = request.param
    write_tokenizer(tmp_path, markers=form.markers if marker_kind == "special" else ())
    path = str(tmp_path / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(path)
    if marker_kind == "added":
        backend.add_tokens(list(form.markers))
        backend.save(path)
    vocabulary = Vocabulary(TextFiles.read(tmp_path), backend.get_vocab_size())
    tokenizer, grammar_tokenizer = vocabulary.tokenizers()
    grammar = Grammar(tokenizer, follows_reasoning=True)
    tools = [Tool(name, "", schema) for name, schema in schemas.items()]
    grammar.add_calls(form, tools, just_one=False)
    matcher = LLMatcher(grammar_tokenizer, grammar.source(), log_level=0)
    return form.for_tools(tools), tokenizer, matcher


def allowed_tokens(matcher):
    mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    return np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()


def is_allowed(guided, arguments):
    form, tokenizer, fresh_matcher = guided
    written = form.calls(form.call("go", as_json(arguments)), form.call("stay", "{}"))
    tokens = tokenizer.encode(form.lead + written, add_special_tokens=False)
    matcher = fresh_matcher.deep_copy()
    return all(
        token in allowed_tokens(matcher) and matcher.consume_token(token)
        for token in [*tokens, EOS]
    )


@pytest.mark.parametrize(
    "schemas",
    [SCHEMAS | {"go": {"properties": {"a": {"type": "string", "minLength": 1}}}}],
    ids=[""],
)
def test_a_string_that_must_not_be_empty_may_hold_any_character(guided):
    assert is_allowed(guided, {"a": 'a<"｜'})
    assert not is_allowed(guided, {"a": ""})


def test_the_grammar_allows_what_a_model_would_write_and_no_wrong_call(guided):
    form = guided[0]
    fits = partial(is_allowed, guided)
    good = {"text": '<a>\n"狐｜"</a></', "short": None, "unit": "c", "sized": "狐<", "days": [2]}
    if form == GLM:
        # A string with a limit on its length must be written as JSON to hold this character.
        good["sized"] = "狐>"
    assert fits(good)
    assert fits(good | {"text": "", "short": "s", "unit": "", "sized": 1})
    for wrong in [{"unit": "f"}, {"sized": "long"}, {"days": [3]}, {"other": 1}]:
        assert not fits(good | wrong)
    # GLM writes the number 1 as it does the text "1".
    assert fits(good | {"text": 1}) == (form == GLM)
    assert not fits({"unit": "c"})


def random_answer(matcher, string_end, rng):
    """Follows the grammar at random. Chance would seldom spell `string_end`, so it is favoured."""
    tokens = []
    while (choices := allowed_tokens(matcher)) != [EOS]:
        ends_string = rng.random() < 0.2 and matcher.validate_tokens(string_end) == len(string_end)
        step = string_end if ends_string else [rng.choice(choices)]
        if step == [EOS]:
            break
        tokens += step
        assert matcher.consume_tokens(step)
        assert len(tokens) < 5000
    return tokens


def test_whatever_the_grammar_allows_fits_the_schema(guided):
    form, tokenizer, fresh_matcher = guided
    rng = random.Random(0)
    string_end = tokenizer.encode(
        form.tags.value_end if form.tags else '"', add_special_tokens=False
    )
    called_tools = set()
    for _ in range(12):
        tokens = random_answer(fresh_matcher.deep_copy(), string_end, rng)
        pieces = parse([tokenizer.decode(tokens, skip_special_tokens=False)], "closed", form)
        pieces = [(part, text) for part, text in pieces if text.strip()]
        assert [part for part, _ in pieces] == [AnswerPart.NAME, AnswerPart.ARGUMENTS] * (
            len(pieces) // 2
        )
        for (_, name), (_, arguments) in zip(pieces[::2], pieces[1::2], strict=True):
            jsonschema.validate(json.loads(arguments), SCHEMAS[name])
            called_tools.add(name)
    assert called_tools >= {"go", "stay"}
