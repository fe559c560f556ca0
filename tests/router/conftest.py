import pytest

from splitserve.router.model import Model
from splitserve.text.chat import ChatFormat
from splitserve.text.files import TextFiles
from splitserve.text.template import ChatTemplate
from splitserve.text.tokenizer import Tokenizer
from tests.support.checkpoints import MARKERS, V3_1_TEMPLATE, VOCABULARY, write_tokenizer


@pytest.fixture(scope="session")
def text_files(tmp_path_factory):
    """A tiny tokenizer, with a template that can reason and call tools."""
    folder = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(folder, MARKERS, V3_1_TEMPLATE)
    return TextFiles.read(folder)


@pytest.fixture(scope="session")
def model(text_files):
    return Model(
        name="tiny",
        tokenizer=Tokenizer(text_files),
        chat=ChatFormat(ChatTemplate(text_files.chat_template, text_files.special_tokens)),
        vocab_size=VOCABULARY,
        block_size=16,
        defaults={},
    )
