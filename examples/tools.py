"""One round of tool use, with OpenAI's SDK. Usage: tools.py [URL]"""

import json
import sys

from openai import OpenAI

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {
    "name": "weather",
    "description": "Tells the weather in a city.",
    "parameters": CITY | {"additionalProperties": False},
}

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
client = OpenAI(base_url=f"{url}/v1", api_key="unused")
settings = {
    "model": client.models.list().data[0].id,
    "tools": [{"type": "function", "function": WEATHER}],
    "temperature": 0,
    "max_tokens": 60,
}
messages = [{"role": "user", "content": "What is the weather in Paris?"}]

# The demo model is too small to decide on a call by itself, so one is required of it.
reply = client.chat.completions.create(
    messages=messages, tool_choice="required", parallel_tool_calls=False, **settings
)
messages.append(reply.choices[0].message)
for call in reply.choices[0].message.tool_calls:
    print(f"{call.function.name}({json.loads(call.function.arguments)})")
    messages.append({"role": "tool", "tool_call_id": call.id, "content": "Sunny, and 21 degrees."})

reply = client.chat.completions.create(messages=messages, tool_choice="none", **settings)
print(reply.choices[0].message.content)
