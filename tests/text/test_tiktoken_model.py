"""Kimi's vocabulary format, judged by the tiktoken library."""

import json
import random
from base64 import b64encode

import pytest
import tiktoken
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher

from splitserve.decode.guide import Vocabulary
from splitserve.errors import UserError
from splitserve.text.files import TextFiles
from splitserve.text.tokenizer import Tokenizer

PATTERN = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
WORDS = [
    *"a b ab A B the 's 'LL 1 23 ٣ Ⅷ 狐 狸 々 〇 。 の カー 한 Я ж ß ǅ ʰ م कि ไม่ 🦊 . #".split(),  # noqa: SIM905
    *[" ", "  ", "\n", "\r\n", "\t", "\xa0", "\x85", "\u3000", "\u0301", "\u200d", "\0"],
]


def make_tokens():
    """Random pieces of text. Some span the pattern's splits, and no merge reaches some others."""
    rng = random.Random(0)
    # A dict drops repeats and, unlike a set, keeps the order.
    pieces = {}
    text = "".join(rng.choices(WORDS, k=20000)).encode()
    while len(pieces) < 6000:
        start = rng.randrange(len(text) - 6)
        pieces[text[start : start + rng.randint(2, 6)]] = None
    return [bytes([byte]) for byte in range(256)] + list(pieces)


TOKENS = make_tokens()
FIRST_ADDED = len(TOKENS)
LINES = [f"{b64encode(token).decode()} {rank}" for rank, token in enumerate(TOKENS)]
ADDED = {
    FIRST_ADDED: {"content": "[BOS]", "special": True},
    FIRST_ADDED + 1: {"content": "[EOS]", "special": True},
    FIRST_ADDED + 11: {"content": "<|tool_call_begin|>", "special": False},
    FIRST_ADDED + 255: {"content": "[PAD]", "special": True},
}


def write_and_read(folder, lines=LINES, added=ADDED):
    (folder / "tiktoken.model").write_bytes("\n".join(lines).encode())
    config = {"added_tokens_decoder": added, "bos_token": "[BOS]", "eos_token": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return TextFiles.read(folder)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_and_read(tmp_path_factory.mktemp("kimi"))


@pytest.fixture(scope="module")
def tokenizer(files):
    return Tokenizer(files)


@pytest.fixture(scope="module")
def reference():
    special = {token["content"]: token_id for token_id, token in ADDED.items()}
    special[f"<|reserved_token_{FIRST_ADDED + 5}|>"] = FIRST_ADDED + 5
    ranks = {token: rank for rank, token in enumerate(TOKENS)}
    return tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)


special_tokens = st.sampled_from(
    ["[PAD]", "<|tool_call_begin|>", f"<|reserved_token_{FIRST_ADDED + 5}|>"]
)
words = st.lists(st.sampled_from(WORDS), min_size=8).map("".join)


@settings(max_examples=300)
@given(text=st.lists(words | special_tokens | st.characters(codec="utf-8")).map("".join))
def test_the_ids_are_tiktokens(tokenizer, reference, text):
    ids = tokenizer.encode(text, add_special_tokens=True)
    assert ids == reference.encode(text, allowed_special="all")
    assert tokenizer.decode(ids, skip_special_tokens=False) == text
    assert b"".join(map(tokenizer.token_bytes, ids)) == text.encode()


def test_llguidance_takes_the_converted_tokenizer(files):
    tokenizer, grammar_tokenizer = Vocabulary(files, FIRST_ADDED + 256).tokenizers()
    assert tokenizer.size == FIRST_ADDED + 256
    assert tokenizer.eos_tokens == {FIRST_ADDED + 1}
    assert (
        tokenizer.decode([FIRST_ADDED, FIRST_ADDED + 5, FIRST_ADDED + 11]) == "<|tool_call_begin|>"
    )
    matcher = LLMatcher(grammar_tokenizer, f'start: <[{FIRST_ADDED + 11}]> "the 狐狸"')
    assert matcher.consume_tokens(
        tokenizer.encode("<|tool_call_begin|>the 狐狸", add_special_tokens=False)
    )
    assert matcher.is_accepting()


def test_a_byte_order_mark_and_blank_lines_change_nothing(files, tmp_path):
    assert write_and_read(tmp_path, ["\ufeff", *(f"{line}\r\n\r" for line in LINES)]) == files


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("Ag==", "should be"),
        ("A*g== 2", "should be"),
        ("Ag== two", "should be"),
        ("AA== 2", "repeats"),
        ("Ag== 1", "needs its own"),
        ("Ag== 99999", "needs its own"),
    ],
)
def test_a_damaged_line_is_named(tmp_path, line, cause):
    with pytest.raises(UserError, match=f"tiktoken.model is damaged: line 4 {cause}"):
        write_and_read(tmp_path, ["", *LINES[:2], line, *LINES[3:]])


@pytest.mark.parametrize(
    ("lines", "added", "cause"),
    [
        ([], ADDED, "byte 0x00"),
        (LINES[:300], ADDED, "cut short"),
        (LINES, None, "needs an added"),
        (LINES, {FIRST_ADDED: {}}, "no content"),
        (LINES, {FIRST_ADDED: {"content": "a"}}, "repeats"),
    ],
)
def test_files_that_would_give_wrong_ids_are_refused(tmp_path, lines, added, cause):
    with pytest.raises(UserError, match=cause):
        write_and_read(tmp_path, lines, added)
