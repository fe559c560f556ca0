"""Tokenizer folders as people leave them, each compared with what transformers makes of it."""

import json
import re
import shlex

import pytest
import tokenizers
import xxhash
from tokenizers import processors

from splitserve.errors import UserError
from splitserve.text.files import TextFiles
from splitserve.text.template import ChatTemplate
from splitserve.text.tokenizer import Tokenizer
from tests.support.checkpoints import BOS, EOS, write_tokenizer
from tests.support.shared_data import shared_file

TEXT = "the <new> fox<other>jumps <eos> over<new>"
MESSAGES = [{"role": "user", "content": "fox?"}, {"role": "assistant", "content": "dog."}]


def edit(path, **fields):
    old = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(old | fields))


@pytest.fixture
def folder(tmp_path):
    write_tokenizer(tmp_path)
    edit(tmp_path / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    return tmp_path


def reference(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def read(folder):
    return Tokenizer(TextFiles.read(folder))


def listed(folder, *entries, gap=0):
    first_id = read(folder).size + gap
    return {str(first_id + index): entry for index, entry in enumerate(entries)}


@pytest.mark.parametrize("special", [False, True])
def test_a_token_only_in_added_tokens_decoder_is_one_id(folder, special):
    new_id = read(folder).size
    added = listed(folder, {"content": "<new>", "special": special})
    edit(folder / "tokenizer_config.json", added_tokens_decoder=added)
    tokenizer = read(folder)
    assert tokenizer.encode("<new>", add_special_tokens=False) == [new_id]
    assert tokenizer.decode([new_id]) == ("" if special else "<new>")
    assert tokenizer.encode(TEXT, add_special_tokens=True) == reference(folder).encode(TEXT)


def stripping_tokens(folder):
    entries = [{"content": "<new>", "lstrip": True, "rstrip": True}, {"content": "<other>"}]
    edit(folder / "tokenizer_config.json", added_tokens_decoder=listed(folder, *entries))


def ids_with_a_gap(folder):
    added = listed(folder, {"content": "<new>"}, gap=7)
    edit(folder / "tokenizer_config.json", added_tokens_decoder=added)


def changed_flags(folder):
    added = {str(EOS): {"content": "<eos>", "special": True, "lstrip": True, "normalized": False}}
    edit(folder / "tokenizer_config.json", added_tokens_decoder=added)


def named_tokens(folder):
    path = folder / "tokenizer_config.json"
    edit(path, pad_token="<other>", additional_special_tokens=["<new>"])


def older_files(folder):
    edit(folder / "added_tokens.json", **{"<new>": read(folder).size})
    edit(folder / "special_tokens_map.json", pad_token="<other>")


@pytest.mark.parametrize(
    "change", [stripping_tokens, ids_with_a_gap, changed_flags, named_tokens, older_files]
)
def test_tokens_added_beside_tokenizer_json_are_as_in_transformers(folder, change):
    before = read(folder).encode(TEXT, add_special_tokens=True)
    change(folder)
    expected = reference(folder)
    ids = read(folder).encode(TEXT, add_special_tokens=True)
    assert ids == expected.encode(TEXT) != before
    assert read(folder).decode(ids) == expected.decode(ids, skip_special_tokens=True)


def test_a_token_that_cannot_have_its_listed_id_is_reported(folder, caplog):
    ids_with_a_gap(folder)
    read(folder)
    assert "lists the token '<new>' as" in caplog.text


def test_a_damaged_list_of_tokens_is_refused_with_a_remedy(folder):
    edit(folder / "tokenizer_config.json", added_tokens_decoder={"first": "<new>"})
    with pytest.raises(UserError, match="save_pretrained"):
        read(folder)


def test_workers_of_the_release_have_the_same_tokenizer_in_their_signature(folder):
    stripping_tokens(folder)
    stored = json.loads((folder / "tokenizer.json").read_text())
    released = xxhash.xxh3_64_hexdigest(json.dumps(stored, separators=(",", ":")).encode())
    assert TextFiles.read(folder).tokenizer_hash == released


def set_post_processor(folder, processor):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = processor
    backend.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize(
    ("processor", "ending"),
    [
        (None, []),
        (processors.ByteLevel(), []),
        (processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", BOS)]), []),
        (processors.TemplateProcessing("$A <eos>", special_tokens=[("<eos>", EOS)]), [EOS]),
    ],
)
def test_add_bos_token_in_tokenizer_config_gives_one_bos(folder, processor, ending):
    set_post_processor(folder, processor)
    edit(folder / "tokenizer_config.json", add_bos_token=True)
    tokenizer = read(folder)
    plain = tokenizer.encode("fox", add_special_tokens=False)
    assert BOS not in plain
    assert tokenizer.encode("fox", add_special_tokens=True) == [BOS, *plain, *ending]
    assert tokenizer.encode("<bos>fox", add_special_tokens=True) == [BOS, *plain, *ending]


def test_without_add_bos_token_there_is_no_bos(folder):
    set_post_processor(folder, processors.ByteLevel())
    assert read(folder).encode("fox", add_special_tokens=True) == reference(folder).encode("fox")


def test_deepseek_v2s_published_settings_give_one_bos(folder):
    settings = shared_file("templates/DeepSeek-V2.tokenizer_config.json").read_text()
    (folder / "tokenizer_config.json").write_text(settings)
    set_post_processor(folder, processors.ByteLevel())
    tokenizer = read(folder)
    ids = tokenizer.encode("fox", add_special_tokens=True)
    assert tokenizer.decode(ids, skip_special_tokens=False) == "<｜begin▁of▁sentence｜>fox"


def rendered(folder, **variables):
    files = TextFiles.read(folder)
    return ChatTemplate(files.chat_template, files.special_tokens).render(MESSAGES, variables)


def test_a_generation_tag_renders_as_in_transformers(folder):
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}\n[{{ m.role }}]\n  {% generation %}\n"
        "{{ m.content }}{{ loop.index }}{{ eos_token }}\n  {%- endgeneration %}\n{% endfor %}"
    )
    expected = reference(folder).apply_chat_template(MESSAGES, tokenize=False)
    assert rendered(folder) == expected == "[user]\nfox?1<eos>[assistant]\ndog.2<eos>"


@pytest.mark.parametrize("tools", [None, [{"type": "function", "function": {"name": "f"}}]])
def test_a_second_template_for_tools_is_chosen_as_in_transformers(folder, tools):
    templates = [
        {"name": "default", "template": "plain {{ documents is none }} \n"},
        {"name": "tool_use", "template": "\n {{ tools | tojson }}\n\n"},
    ]
    edit(folder / "tokenizer_config.json", chat_template=templates)
    expected = reference(folder).apply_chat_template(MESSAGES, tools=tools, tokenize=False)
    assert rendered(folder, tools=tools) == expected


def test_only_vocab_json_and_merges_txt_is_refused_with_a_command_that_helps(folder):
    expected = read(folder).encode("the quick fox", add_special_tokens=False)
    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    edit(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", bos_token="<bos>")
    with pytest.raises(UserError, match=r"vocab\.json and merges\.txt") as refusal:
        read(folder)

    _, _, code = shlex.split(re.search(r'python -c ".*"', str(refusal.value))[0])
    exec(code.replace("FOLDER", str(folder)))
    assert read(folder).encode("the quick fox", add_special_tokens=False) == expected
