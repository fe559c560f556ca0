"""Any tokens at all, through the detokenizer, the parsers and the stop matcher.

Streamed text equals whole text, and the work grows only as the number of tokens does.
"""

from dataclasses import replace
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models

from splitserve.text.byte_level import CHARACTER_OF
from splitserve.text.detokenizer import Detokenizer
from splitserve.text.parser import THINK_BEGIN, THINK_END, AnswerParser
from splitserve.text.stops import StopStrings
from splitserve.text.tokenizer import Tokenizer
from splitserve.text.tools import FORMATS
from tests.support.checkpoints import BOS, EOS, MARKERS, VOCABULARY
from tests.support.harness.text import text_files
from tests.text.parsing import parse
from tests.text.work import is_linear, work_of

FILES = text_files(MARKERS)
TOKENIZER = Tokenizer(FILES)
# This is a multiple of the most tokens that the detokenizer holds back.
REPEATS = 64

thinkings = st.sampled_from(["open", "possible", "closed"])
# A model may have more logits than its tokenizer has tokens.
any_token = st.integers(0, VOCABULARY + 10)


def byte_token(byte):
    return TOKENIZER.id_of(CHARACTER_OF[byte])


awkward_token = st.sampled_from([EOS, *map(byte_token, b"\x80\xbf\xc3\xe4\xed\xf0\x9f\xff ")])
token_lists = st.lists(any_token | awkward_token, max_size=80)


def detokenize(tokens, skip=True, tokenizer=TOKENIZER, prompt=(BOS,)):
    detokenizer = Detokenizer(tokenizer, list(prompt), skip)
    return [*map(detokenizer.push, tokens), detokenizer.rest()]


def words_of(form):
    """Markers, their halves, and what may stand between them."""
    markers = [THINK_BEGIN, THINK_END, form.lead + form.calls_begin, form.calls_end]
    markers += [form.before_name, form.after_name, *form.endings]
    markers.append(form.calls_begin + form.before_name + "f" + form.after_name)
    if tags := form.tags:
        tag = tags.value_begin("key", is_string=True)
        markers += [tag, tags.name_begin, tags.value_begin("n", False), tags.value_end]
    halves = [marker[: len(marker) // 2] for marker in markers]
    return [*markers, *markers, *halves, *' \n{"x1<狐']


@st.composite
def answers(draw, form, max_words):
    """Tokens that often lead into a call, whatever else they hold."""
    words = st.sampled_from(words_of(form)).map(lambda word: TOKENIZER.encode(word, False))
    runs = draw(st.lists(words | words | st.lists(any_token, max_size=2), max_size=max_words))
    return [token for run in runs for token in run]


def parse_all(chunks, thinking, form):
    parser = AnswerParser(thinking, form)
    for chunk in chunks:
        list(parser.push(chunk))
    list(parser.rest())


def find_stops(chunks, stops, may_stop=True):
    finder = StopStrings(stops)
    sent = []
    for chunk in chunks:
        sent.append(finder.push(chunk, may_stop))
        if finder.matched is not None:
            break
    return "".join(sent) + finder.rest(), finder.matched


def test_the_count_of_work_sees_a_text_that_is_searched_again_for_each_piece():
    class Rereader:
        held = ""

        def push(self, text):
            self.held += text
            return self.held.find("marker")

    def work_for(repeats):
        pushes = map(Rereader().push, "x" * repeats)
        return work_of(list, pushes, folder=str(Path(__file__).parent))

    assert not is_linear(work_for, REPEATS)


@given(tokens=token_lists, skip=st.booleans())
def test_any_tokens_stream_to_the_text_that_the_library_decodes(tokens, skip):
    assert "".join(detokenize(tokens, skip)) == TOKENIZER.decode(tokens, skip)


@pytest.fixture(scope="module")
def sentencepiece():
    """A tokenizer like Llama-2's, which spells rare characters as bytes and drops a first space."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "b", "▁a", "▁b", "▁ab"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return Tokenizer(replace(FILES, tokenizer_json=backend.to_str()))


@given(words=st.lists(st.sampled_from(["▁", "a", "▁a", "▁ab", "狐", "🦊", "é", "\n"])))
def test_sentencepiece_tokens_stream_to_what_they_add_to_the_prompt(sentencepiece, words):
    tokens = []
    for word in words:
        piece = sentencepiece.id_of(word)
        tokens += list(word.encode()) if piece is None else [piece]
    prompt = [sentencepiece.id_of("▁b")]
    streamed = "".join(detokenize(tokens, tokenizer=sentencepiece, prompt=prompt))
    assert "b" + streamed == sentencepiece.decode(prompt + tokens)


@pytest.mark.parametrize("token", [byte_token(0x80), byte_token(0xF0), EOS, VOCABULARY + 1])
def test_a_run_of_tokens_that_make_no_character_takes_linear_work(token):
    assert is_linear(lambda repeats: work_of(detokenize, [token] * repeats), 1024)


def test_a_run_of_stray_bytes_is_sent_before_it_ends():
    *pushed, rest = detokenize([byte_token(0x80)] * 1000)
    assert "".join(pushed) + rest == "\N{REPLACEMENT CHARACTER}" * 1000
    assert len(rest) < 32


@settings(max_examples=30)
@given(start=token_lists, motif=st.lists(any_token | awkward_token, min_size=1, max_size=4))
def test_detokenizing_any_tokens_takes_linear_work(start, motif):
    assert is_linear(lambda repeats: work_of(detokenize, start + motif * repeats), REPEATS)


@pytest.mark.parametrize("form", FORMATS, ids=range(len(FORMATS)))
@settings(max_examples=60)
@given(data=st.data(), thinking=thinkings)
def test_any_tokens_parse_alike_one_by_one_and_whole(form, data, thinking):
    tokens = data.draw(answers(form, max_words=16))
    whole = TOKENIZER.decode(tokens, skip_special_tokens=False)
    assert parse(detokenize(tokens, skip=False), thinking, form) == parse([whole], thinking, form)


@pytest.mark.parametrize("form", FORMATS, ids=range(len(FORMATS)))
@settings(max_examples=10)
@given(data=st.data(), thinking=thinkings)
def test_parsing_any_tokens_takes_linear_work(form, data, thinking):
    start = detokenize(data.draw(answers(form, max_words=6)), skip=False)
    motif = detokenize(data.draw(answers(form, max_words=2)), skip=False)
    assert is_linear(
        lambda repeats: work_of(parse_all, start + motif * repeats, thinking, form), REPEATS // 4
    )


@pytest.mark.parametrize("form", FORMATS, ids=range(len(FORMATS)))
@pytest.mark.parametrize("filler", [" ", "x"])
def test_an_answer_that_runs_on_in_any_state_of_the_parser_takes_linear_work(form, filler):
    answer = f"{THINK_BEGIN}so{THINK_END}" + form.calls(form.call("f", '{"a": "b", "c": 1}'))
    starts = [answer[:cut] for cut in range(0, len(answer), 5)]
    starts.append(THINK_END + form.calls_begin + form.before_name + "f" + form.after_name + "{")
    for start in starts:

        def work_for(repeats, start=start):
            return work_of(parse_all, [start, *[filler * 16] * repeats], "possible", form)

        assert is_linear(work_for, 12), start


@given(data=st.data(), tokens=token_lists)
def test_any_tokens_stop_at_the_same_text_one_by_one_and_whole(data, tokens):
    whole = TOKENIZER.decode(tokens)
    excerpts = st.builds(
        lambda at, size: whole[at : at + size], st.integers(0, 99), st.integers(1, 9)
    )
    near_misses = excerpts.map(lambda excerpt: excerpt + "?")
    stops = data.draw(st.lists(excerpts.filter(bool) | near_misses, max_size=4))
    text, matched = find_stops(detokenize(tokens), stops)
    assert (text, matched) == find_stops([whole], stops)
    assert whole.startswith(text + matched) if matched else text == whole
    assert not any(stop in text for stop in stops)


@settings(max_examples=30)
@given(
    motif=st.lists(st.text("ab", max_size=3), min_size=1, max_size=3),
    stops=st.lists(st.text("ab", min_size=1, max_size=8), min_size=1, max_size=3),
)
def test_looking_for_any_stop_strings_takes_linear_work(motif, stops):
    assert is_linear(lambda repeats: work_of(find_stops, motif * repeats, stops, False), REPEATS)


def test_a_long_stop_string_that_nearly_matches_takes_no_more_steps_than_a_short_one():
    def work_for(length):
        return work_of(find_stops, ["a" * 4000, "a" * 4000], ["a" * length + "b"], steps_only=True)

    assert work_for(1000) < 1.2 * work_for(10)
