"""The prompts, calls and grammars of Kimi-K2, DeepSeek-V3.2 and V4."""

import json
import random

import jsonschema
import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher

from splitserve.decode.guide import Vocabulary
from splitserve.text.chat import ChatFormat
from splitserve.text.dsml import MARK, VALUE_END, value_begin
from splitserve.text.files import TextFiles
from splitserve.text.grammar import Grammar
from splitserve.text.parser import AnswerParser, Part
from splitserve.text.template import ChatTemplate
from splitserve.text.tools import KIMI_K2, V3_2, V4, Tool
from tests.support.checkpoints import EOS, write_tokenizer
from tests.text.test_parser import every_split, parse

KIMI_TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}[{{ m.role }}{{ m.tool_call_id }}]"
    "{{ m.content }}{% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}"
    "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ c.function.arguments }}"
    "<|tool_call_end|>{% endfor %}<|tool_calls_section_end|>{% endif %}{% endfor %}"
)
TOOLS = [Tool("go", "Travels.", {"type": "object"})]
prose = st.lists(st.sampled_from(["a", " ", "\n", '"', "\\", "{", "</", "</｜DSML", "狐"])).map(
    "".join
)
values = prose | st.none() | st.booleans() | st.integers() | st.lists(prose, max_size=2)
objects = st.dictionaries(st.text("a狐\\ ", max_size=3), values, max_size=3)


def as_json(value):
    return json.dumps(value, ensure_ascii=False)


@given(st.sampled_from([V3_2, V4, KIMI_K2]), prose, st.lists(objects, min_size=1, max_size=2))
def test_calls_become_json_at_every_split(form, text, calls):
    written = form.calls(*(form.call("f.g:1", as_json(call)) for call in calls))
    expected = [(Part.TEXT, text)] * bool(text)
    for call in calls:
        expected += [(Part.NAME, "f.g:1"), (Part.ARGUMENTS, as_json(call))]
        expected += [(Part.BETWEEN_CALLS, "")]
    answer = text + form.lead + written
    assert all(parse(pieces, "closed", form) == expected for pieces in every_split(answer))


TAGS = [value_begin("x", True), value_begin("x", False), VALUE_END, *V4.endings, V4.calls_end]
TAGS += [V4.before_name, V4.after_name, V4.calls_begin, f'<{MARK}parameter name="x']
OPENING = f'{V4.calls_begin}\n{V4.before_name}f">\n'


@given(st.lists(st.sampled_from([*TAGS, "x", "x", "{", "1", "\n", " "]), max_size=10))
def test_no_text_is_lost_from_nonsense_or_a_cut_off(words):
    whole = parse([text := OPENING + "".join(words)], "closed", V4)
    assert all(parse(pieces, "closed", V4) == whole for pieces in every_split(text))
    assert "".join(piece for _, piece in whole).count("x") == text.count("x")


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        (f"{value_begin('a', False)}NaN{VALUE_END}{V4.endings[0]}", '{"a": "NaN"}'),
        (f"{value_begin('a', True)}unclosed{V4.endings[0]}", '{"a": "unclosed"}'),
        (f'{{"a": 1}}\n{V4.endings[0]}', '{"a": 1}'),
        (f"{value_begin('a', False)}[1, ", '{"a": [1,'),
        (f"{value_begin('a', True)}cut</", '{"a": "cut</'),
    ],
)
def test_a_careless_call_is_json_and_a_cut_one_is_not(body, arguments):
    assert parse([OPENING + body], "closed", V4)[1] == (Part.ARGUMENTS, arguments)


def test_a_string_streams_before_it_ends():
    pieces = AnswerParser("closed", V4).push(f"{OPENING}{value_begin('a', True)}so far")
    assert "".join(text for _, text in pieces) == 'f{"a": "so far'


def chat_format(folder, model_type, template=""):
    write_tokenizer(folder, template=template)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    files = TextFiles.read(folder)
    return ChatFormat(ChatTemplate(files.chat_template, files.special_tokens))


def says(role, content, **fields):
    return {"role": role, "content": content} | fields


def calling(*calls, **fields):
    made = [{"id": i, "function": {"name": n, "arguments": a}} for i, n, a in calls]
    return says("assistant", "", tool_calls=made, **fields)


@pytest.mark.parametrize(
    ("ids", "answered", "order"),
    [
        ("ab", "ba", (1, 0)),
        ("aa", "aa", (0, 1)),
        (["", ""], ["", ""], (0, 1)),
        ("ab", "?b", (0, 1)),
    ],
)
def test_kimi_sees_its_own_ids_whatever_the_clients_are(tmp_path, ids, answered, order):
    chat = chat_format(tmp_path, "kimi_k2", KIMI_TEMPLATE)
    turn = [calling(*((i, "go", "{}") for i in ids))]
    turn += [says("tool", "r", tool_call_id=i) for i in answered]
    prompt = chat.render([says("user", "?"), *turn, *turn], TOOLS, {}).text
    assert chat.tools is KIMI_K2 and prompt.count("Travels.") == 1
    assert all(prompt.count(f"begin|>functions.go:{i}<|") == 1 for i in range(4))
    assert prompt.endswith("".join(f"[toolfunctions.go:{2 + i}]r" for i in order))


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
TURNS = {
    "deepseek_v32": (
        "<｜User｜>Q1<｜Assistant｜></think>A1<eos><｜User｜>Q2<｜Assistant｜><think>R2</think>\n\n"
        f"<｜DSML｜function_calls>{INVOKES}</｜DSML｜function_calls><eos>\n\n<function_results>\n"
        "<result>A</result>\n<result>B</result>\n</function_results>\n\n<think>"
    ),
    "deepseek_v4": (
        "<｜User｜>Q1<｜Assistant｜><think>R1</think>A1<eos><｜User｜>Q2<｜Assistant｜><think>R2"
        f"</think>\n\n<｜DSML｜tool_calls>{INVOKES}</｜DSML｜tool_calls><eos><｜User｜>"
        "<tool_result>A</tool_result>\n\n<tool_result>B</tool_result><｜Assistant｜><think>"
    ),
}


@pytest.mark.parametrize(("model_type", "form"), [("deepseek_v32", V3_2), ("deepseek_v4", V4)])
def test_the_built_in_formats(tmp_path, model_type, form):
    chat = chat_format(tmp_path, model_type)
    assert chat.tools is form
    for switch in ("thinking", "enable_thinking"):
        expected = f"<bos>S\n\n{form.instructions(TOOLS)}{TURNS[model_type]}"
        assert chat.render(HISTORY, TOOLS, {switch: True}) == (expected, "open")
    plain = chat.render(HISTORY, TOOLS, {})
    assert plain.thinking == "closed" and "<think>" not in plain.text and "R2" not in plain.text
    start = "<bos>S<｜User｜>Q1<｜Assistant｜>"
    dropped = chat.render(HISTORY[:4], [], {"thinking": True}).text
    assert dropped == f"{start}</think>A1<eos><｜User｜>Q2<｜Assistant｜><think>"
    continued = chat.render(HISTORY[:3], [], {"thinking": True}, continues=True)
    assert continued == (f"{start}<think>R1</think>A1", "closed")
    assert '{"cut' in chat.render([calling(("a", "go", '{"cut'))], [], {}).text
    assert chat_format(tmp_path, model_type, "its own").render(HISTORY, [], {}).text == "its own"


LISTED = {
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
ONLY = {"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
SCHEMAS = {"go": LISTED, "go:1": {"anyOf": [ONLY]}, "stay": {"additionalProperties": False}}


@pytest.fixture(params=["special", "added", "spelt out"])
def marking(request):
    return request.param


@pytest.fixture(params=[V3_2, V4, KIMI_K2], ids=["V3.2", "V4", "Kimi"])
def guided(request, marking, tmp_path):
    form, path = request.param, str(tmp_path / "tokenizer.json")
    write_tokenizer(tmp_path, form.markers * (marking == "special"))
    backend = tokenizers.Tokenizer.from_file(path)
    backend.add_tokens(list(form.markers * (marking == "added")))
    backend.save(path)
    ours, theirs = Vocabulary(TextFiles.read(tmp_path), backend.get_vocab_size()).tokenizers()
    grammar = Grammar(ours)
    grammar.add_calls(form, [Tool(name, "", s) for name, s in SCHEMAS.items()], just_one=False)
    return form, ours, LLMatcher(theirs, grammar.source(follows_reasoning=True), log_level=0)


def allowed(matcher):
    mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    return np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()


def test_the_grammar_allows_what_a_model_would_write_and_no_wrong_call(guided):
    form, tokenizer, start = guided

    def fits(arguments):
        written = form.calls(form.call("go", as_json(arguments)), form.call("stay", "{}"))
        matcher = start.deep_copy()
        return all(
            token in allowed(matcher) and matcher.consume_token(token)
            for token in [*tokenizer.encode(form.lead + written, False), EOS]
        )

    good = {"text": '<a>\n"狐｜"</a></', "short": None, "unit": "c", "sized": "狐<", "days": [2]}
    assert fits(good) and fits(good | {"text": "", "short": "s", "unit": "", "sized": 1})
    for wrong in [{"unit": "f"}, {"sized": "long"}, {"days": [3]}, {"text": 1}, {"other": 1}]:
        assert not fits(good | wrong)
    assert not fits({"unit": "c"})


def test_whatever_the_grammar_allows_fits_the_schema(guided):
    form, tokenizer, start = guided
    rng, names = random.Random(0), set()
    endings = [tokenizer.encode(text, False) for text in (VALUE_END, '"')]
    for _ in range(12):
        matcher, tokens = start.deep_copy(), []
        while (choices := allowed(matcher)) != [EOS]:
            ending = endings[form is KIMI_K2]  # which chance alone would seldom spell
            ends = rng.random() < 0.2 and matcher.validate_tokens(ending) == len(ending)
            tokens += (step := ending if ends else [rng.choice(choices)])
            assert matcher.consume_tokens(step) and len(tokens) < 5000
        pieces = parse([tokenizer.decode(tokens, skip_special_tokens=False)], "closed", form)
        pieces = [(part, text) for part, text in pieces if text.strip()]
        assert [part for part, _ in pieces] == [Part.NAME, Part.ARGUMENTS] * (len(pieces) // 2)
        for (_, name), (_, arguments) in zip(pieces[::2], pieces[1::2], strict=True):
            jsonschema.validate(json.loads(arguments), SCHEMAS[name])
            names.add(name)
    assert names >= {"go", "stay"}
