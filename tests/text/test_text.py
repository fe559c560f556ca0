"""The tokenizer, the detokenizer, stop strings and chat templates."""

import json
from dataclasses import replace

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models

from splitserve.errors import InvalidRequestError, UserError
from splitserve.text.detokenizer import Detokenizer
from splitserve.text.files import TextFiles
from splitserve.text.stops import StopStrings
from splitserve.text.template import ChatTemplate
from splitserve.text.tokenizer import Tokenizer
from tests.support.checkpoints import BOS
from tests.support.shared_data import shared_file


@pytest.fixture(scope="module")
def files(checkpoints):
    return TextFiles.read(checkpoints["v3"])


@pytest.fixture(scope="module")
def tokenizer(files):
    return Tokenizer(files)


@given(text=st.text(st.characters(codec="utf-8", exclude_characters="\ufffd<")))
def test_no_half_character_is_ever_sent(tokenizer, text):
    tokens = tokenizer.encode(text, add_special_tokens=False)
    detokenizer = Detokenizer(tokenizer, [BOS], skip_special_tokens=True)
    assert "".join(map(detokenizer.push, tokens)) == text
    assert b"".join(map(tokenizer.token_bytes, tokens)) == text.encode()


def test_a_space_that_depends_on_the_token_before_is_kept(files):
    backend = tokenizers.Tokenizer(models.WordLevel({"▁Hello": 0, "▁world": 1}, "▁Hello"))
    backend.decoder = decoders.Metaspace()
    tokenizer = Tokenizer(replace(files, tokenizer_json=backend.to_str()))
    detokenizer = Detokenizer(tokenizer, [0], skip_special_tokens=True)
    assert [detokenizer.push(1), detokenizer.push(1)] == [" world", " world"]


def text_before_first_stop(text, stops):
    """The stop string that ends first wins. Of those that end together, the longest does."""
    for end in range(len(text) + 1):
        lengths = [len(stop) for stop in stops if text[:end].endswith(stop)]
        if lengths:
            return text[: end - max(lengths)]
    return text


@given(
    pieces=st.lists(st.text("abc", max_size=4)),
    stops=st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
)
def test_stop_strings_do_not_depend_on_where_the_text_is_split(pieces, stops):
    expected = text_before_first_stop("".join(pieces), stops)
    finder = StopStrings(stops)
    sent = ""
    for piece in pieces:
        sent += finder.push(piece)
        assert expected.startswith(sent)
        assert not finder.rest() or any(stop.startswith(finder.rest()) for stop in stops)
        if finder.matched:
            break
    assert sent + finder.rest() == expected


def test_a_stop_string_counts_if_it_ends_after_min_tokens():
    finder = StopStrings([",,"])
    sent = [finder.push(",", may_stop) for may_stop in (False, False, True)]
    assert sent == ["", ",", ""]
    assert finder.matched == ",,"


def test_the_ids_are_those_of_tokenizer_json_and_bos_appears_once(files, tokenizer):
    text = "the quick  brown fox, 你好"
    plain = tokenizers.Tokenizer.from_str(files.tokenizer_json).encode(text).ids
    assert plain[0] == BOS != plain[1]
    assert tokenizer.encode(text, add_special_tokens=True) == plain
    assert tokenizer.encode(f"<bos>{text}", add_special_tokens=True) == plain
    assert tokenizer.decode(plain) == text


def test_a_template_cannot_reach_python():
    template = ChatTemplate("{{ messages.__class__.__mro__[1].__subclasses__() }}", {})
    with pytest.raises(InvalidRequestError, match="unsafe"):
        template.render([], {})


def test_template_errors_are_named():
    with pytest.raises(UserError, match="line 2"):
        ChatTemplate("fine\n{% for %}", {})
    with pytest.raises(InvalidRequestError, match="roles must alternate"):
        ChatTemplate("{{ raise_exception('roles must alternate') }}", {}).render([], {})
    with pytest.raises(InvalidRequestError, match="--chat-template"):
        ChatTemplate("", {}).render([], {})


def test_deepseeks_templates_render_as_in_transformers():
    from transformers.utils.chat_template_utils import render_jinja_template

    v3_settings = json.loads(shared_file("templates/DeepSeek-V3.tokenizer_config.json").read_text())
    v3_1_source = shared_file("templates/DeepSeek-V3.1.chat_template.jinja").read_text()
    roles = ["system", "user", "assistant", "user"]
    messages = [{"role": role, "content": f"text of {role}"} for role in roles]
    for source in (v3_settings["chat_template"], v3_1_source):
        expected, _ = render_jinja_template(
            [messages],
            chat_template=source,
            add_generation_prompt=True,
            bos_token="B",
            thinking=True,
        )
        template = ChatTemplate(source, {"bos_token": "B"})
        assert [template.render(messages, {"thinking": True})] == expected
