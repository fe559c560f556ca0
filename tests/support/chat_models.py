"""A chat template for each tool format, and clusters that serve one and say what they are told."""

import contextlib
import json
from dataclasses import dataclass

from splitserve.text.tools import GLM, HERMES, KIMI_K2, V3, V3_1, V3_2, V4, ToolFormat
from tests.support.checkpoints import EOS, MARKERS, R1_TEMPLATE, V3_1_TEMPLATE
from tests.support.harness import Harness
from tests.support.harness.text import text_files
from tests.support.shared_data import shared_file

KIMI_TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}[{{ m.role }}{{ m.tool_call_id }}]"
    "{{ m.content }}{% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}"
    "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ c.function.arguments }}"
    "<|tool_call_end|>{% endfor %}<|tool_calls_section_end|>{% endif %}{% endfor %}"
)
HERMES_TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for c in m.tool_calls %}{{ '\\n' if m.content or not loop.first }}<tool_call>\n"
    "{{ c.function | tojson }}\n</tool_call>{% endfor %};{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
GLM_TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function.name }}"
    "{% for key, value in c.function.arguments.items() %}<arg_key>{{ key }}</arg_key>"
    "<arg_value>{{ value if value is string else value | tojson }}</arg_value>{% endfor %}"
    "</tool_call>{% endfor %};{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
THINK_TAGS = ("<think>", "</think>")


def published_template(name):
    text = shared_file(f"templates/{name}").read_text()
    return json.loads(text)["chat_template"] if name.endswith(".json") else text


@dataclass(frozen=True)
class ChatModel:
    form: ToolFormat
    # This is a template, or the name of a published one. Without it, the built-in one serves.
    template: str = ""
    model_type: str = "deepseek_v3"
    # These are single tokens. Any other marker is spelt out.
    markers: tuple[str, ...] = ()
    # If it reasons, the model writes this around its reasoning.
    reasoning: str | None = None

    def text_files(self):
        is_published = self.template.endswith((".jinja", ".json"))
        template = published_template(self.template) if is_published else self.template
        return text_files(self.markers, template, self.model_type)

    def writes(self, reasoning="", text="", calls=()):
        """An answer as the model writes it. Each call is a name and its arguments."""
        answer = (self.reasoning or "").format(reasoning) + text
        if calls:
            lead = self.form.lead if text or self.form is not HERMES else ""
            written = [
                self.form.call(name, json.dumps(arguments, ensure_ascii=False))
                for name, arguments in calls
            ]
            answer += lead + self.form.calls(*written)
        return answer


V4_MODEL = ChatModel(V4, "", "deepseek_v4", (*THINK_TAGS, *V4.markers), "{}</think>")
R1_MODEL = ChatModel(V3, R1_TEMPLATE, markers=tuple(MARKERS), reasoning="{}</think>")
HERMES_MODEL = ChatModel(HERMES, HERMES_TEMPLATE, markers=HERMES.markers)
GLM_MODEL = ChatModel(GLM, GLM_TEMPLATE, markers=GLM.markers)
MODELS = {
    "V4": V4_MODEL,
    "R1": R1_MODEL,
    "Hermes": HERMES_MODEL,
    "V3.2": ChatModel(V3_2, "", "deepseek_v32", reasoning="{}</think>"),
    "V3.1": ChatModel(V3_1, V3_1_TEMPLATE, reasoning="{}</think>"),
    "Kimi": ChatModel(KIMI_K2, KIMI_TEMPLATE, markers=KIMI_K2.markers),
    "published V3": ChatModel(V3, "DeepSeek-V3.tokenizer_config.json"),
    "published Kimi": ChatModel(KIMI_K2, "Kimi-K2.chat_template.jinja"),
    "published Qwen2.5": ChatModel(HERMES, "Qwen2.5.chat_template.jinja"),
    "published GLM-5": ChatModel(
        GLM, "GLM-5.2.chat_template.jinja", markers=GLM.markers, reasoning="{}</think>"
    ),
    "published Qwen3": ChatModel(
        HERMES, "Qwen3.chat_template.jinja", reasoning="<think>{}</think>"
    ),
}


@contextlib.contextmanager
def serving(model, roles=("decode",), **settings):
    with Harness(text=model.text_files(), **{"kv_cache_tokens": 8192} | settings) as harness:
        harness.started_workers = harness.add_workers(*roles)
        yield harness


def encode(cluster, text):
    return cluster.tokenizer.encode(text, add_special_tokens=False).ids


def dictate(cluster, text):
    """Returns the seed with which the model says this and ends, where it is allowed to."""
    return cluster.script([*encode(cluster, text), EOS])


def named_events(response):
    """The events of a stream in which each is named after its type."""
    assert response.status_code == 200, response.text
    events = []
    for frame in response.text.removesuffix("\n\n").split("\n\n"):
        if not frame.startswith(":"):
            name, data = frame.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
    return events
