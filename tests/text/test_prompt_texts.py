"""The texts of a checkpoint's encoder file are read as data, and splitserve's stand in for any."""

import json

import pytest

from splitserve.text.chat import ChatFormat
from splitserve.text.files import TextFiles
from splitserve.text.prompt_texts import ENCODER_FILES
from splitserve.text.template import ChatTemplate
from splitserve.text.tools import Tool
from tests.support.checkpoints import write_tokenizer

TOOLS = 'TOOLS_TEMPLATE = """Call <{dsml_token}x> {% if %} {0.__class__} 狐\n{tool_schemas}"""\n'
FORMAT = 'response_format_template: str = ("Fit " "{schema}")\n'
EFFORT = 'REASONING_EFFORT_MAX = "Think! "\n'
OPENING = (
    '<bos>Think! \n\nCall <｜DSML｜x> {% if %} {0.__class__} 狐\n{"name": "go", "description": '
    '"{schema}", "parameters": {}}\n\nFit {"type": "object"}<｜User｜>'
)


def prompt_with(folder, source, model_type="deepseek_v4", effort="max"):
    """Returns a prompt that needs every text, and the warnings."""
    write_tokenizer(folder, template="")
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    if source is not None:
        (folder / "encoding").mkdir(exist_ok=True)
        (folder / ENCODER_FILES[model_type]).write_bytes(source)
    files = TextFiles.read(folder)
    chat = ChatFormat(ChatTemplate(files.chat_template, files.special_tokens))
    variables = {"thinking": True, "reasoning_effort": effort}
    variables["response_schema"] = {"type": "object"}
    prompt = chat.render(
        [{"role": "user", "content": "?"}], [Tool("go", "{schema}", {})], variables
    )
    return prompt.text, "".join(files.remarks)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_texts_are_used_as_they_stand_and_the_file_is_not_run(tmp_path, encoding, newline):
    ran = tmp_path / "ran"
    source = f"open({str(ran)!r}, 'w')\nx = open({str(ran)!r}, 'w')\n{TOOLS}{FORMAT}{EFFORT}"
    prompt, warning = prompt_with(tmp_path, source.replace("\n", newline).encode(encoding))
    assert prompt.startswith(OPENING)
    assert not warning
    assert not ran.exists()


def test_the_first_encoders_one_text_is_for_the_highest_effort_alone(tmp_path):
    prompt, _ = prompt_with(tmp_path, f"{TOOLS}{FORMAT}{EFFORT}".encode(), effort="high")
    assert prompt.startswith(OPENING.replace("Think! ", ""))


def test_v32_has_its_own_name_for_the_tools_text_and_no_effort(tmp_path):
    source = TOOLS.replace("TOOLS_", "TOOLS_SYSTEM_") + FORMAT
    prompt, warning = prompt_with(tmp_path, source.encode(), "deepseek_v32")
    assert prompt.startswith(OPENING.replace("Think! ", ""))
    assert not warning


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "is missing. Prompts describe tools, response_format, reasoning_effort in"),
        (b"def (", "cannot be read as Python"),
        (f"{FORMAT}{EFFORT}TOOLS_TEMPLATE = 'a' + b".encode(), "Prompts describe tools in"),
    ],
)
def test_splitserves_own_words_stand_in_with_a_warning(tmp_path, source, cause):
    prompt, warning = prompt_with(tmp_path, source)
    assert cause in warning
    assert "To use tools, end your reply" in prompt
    assert '{"type": "object"}<｜User｜>' in prompt
    assert not prompt.startswith("<bos>\n")
