"""A long text that is tokenized in windows gets the tokens that it would get in one go."""

import random
from dataclasses import replace

import pytest
import tokenizers
from tokenizers import Regex, models, normalizers, pre_tokenizers, processors, trainers

from splitserve.errors import InvalidRequestError
from splitserve.text import tokenizer as tokenizer_module
from splitserve.text import windows
from splitserve.text.control_markers import BREAK
from splitserve.text.tokenizer import Tokenizer
from tests.support.harness.text import text_files

PIECES = [
    "the",
    " fox",
    "a",
    " ",
    "\n",
    "7",
    "123",
    "狐",
    "🦊",
    "é",
    "e\u0301",
    "=",
    "<eos>",
    f"<{BREAK}eos>",
]
# These split text as DeepSeek's, GPT-2's and Llama 2's tokenizers do.
PRE_TOKENIZERS = {
    "digits in threes": pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r"\p{N}{1,3}"), "isolated"),
            pre_tokenizers.Split(Regex(r" ?\p{L}+|\s*[\r\n]+|\s+(?!\S)|\s+"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    ),
    "a space in front": pre_tokenizers.ByteLevel(add_prefix_space=True),
    "one word": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
}


def random_text(source, runs):
    lengths = source.choices([1, 2, 5, 300], weights=[50, 20, 10, 1], k=runs)
    return "".join(source.choice(PIECES) * length for length in lengths)


@pytest.fixture(params=PRE_TOKENIZERS)
def tokenizer(request, monkeypatch):
    monkeypatch.setattr(tokenizer_module, "WINDOW_CHARACTERS", 600)
    monkeypatch.setattr(windows, "WINDOW_CHARACTERS", 600)
    monkeypatch.setattr(windows, "_MARGIN_CHARACTERS", 64)
    backend = tokenizers.Tokenizer(models.BPE())
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = PRE_TOKENIZERS[request.param]
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=["<bos>", "<eos>"], max_token_length=12, show_progress=False
    )
    backend.train_from_iterator([random_text(random.Random(0), 2000)], trainer)
    backend.post_processor = processors.TemplateProcessing(
        single="<bos> $A <eos>", special_tokens=[("<bos>", 0), ("<eos>", 1)]
    )
    return Tokenizer(replace(text_files(), tokenizer_json=backend.to_str()))


def test_the_pieces_add_up_to_the_whole(tokenizer):
    for seed in range(20):
        source = random.Random(seed)
        text = source.choice(["", "<bos>"]) + random_text(source, 600)
        adds_special_tokens = seed % 2 == 0
        pieces = list(tokenizer.encode_in_pieces(text, adds_special_tokens))
        assert len(pieces) > 1
        tokens = [token for piece in pieces for token in piece]
        assert tokens == tokenizer.encode(text, adds_special_tokens)


def test_a_run_that_no_window_can_span_is_refused(tokenizer, monkeypatch):
    monkeypatch.setattr(windows, "_MAX_WINDOW_CHARACTERS", 2400)
    with pytest.raises(InvalidRequestError, match="run of whitespace"):
        list(tokenizer.encode_in_pieces(" " * 5000, add_special_tokens=True))
