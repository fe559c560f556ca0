"""One tool loop, as each official client runs it against a local server."""

import asyncio
import json
from itertools import count
from typing import NamedTuple

import agents
import anthropic
import openai

SYSTEM = "You plan trips."
QUESTION = "Where does the fox go? " * 3
TOOL_NAME = "look_up"
DESCRIPTION = "Finds a city."
MAX_TOKENS = 64_000


class Turn(NamedTuple):
    reasoning: str
    text: str
    # Each call's name and arguments.
    calls: list[tuple[str, dict]]


class Seen(NamedTuple):
    turn: Turn
    prompt_tokens: int
    cached_tokens: int


def look_up(city: str) -> str:
    """Finds a city."""
    return f"{city} is over the river."


SCHEMA = agents.function_tool(look_up).params_json_schema
CHAT_TOOL = {
    "type": "function",
    "function": {"name": TOOL_NAME, "description": DESCRIPTION, "parameters": SCHEMA},
}


def _openai_client(url, kind=openai.OpenAI):
    return kind(base_url=f"{url}/v1", api_key="none", max_retries=0)


def _read(events, on_event):
    for _ in events:
        on_event()


def chat_completions(url, extra_bodies, streamed, on_event):
    """Each turn takes the next of `extra_bodies`. A stream calls `on_event` for each event."""
    create = _openai_client(url).chat.completions.create
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
    for extra_body in extra_bodies:
        fields = {"model": "", "messages": messages, "tools": [CHAT_TOOL], "extra_body": extra_body}
        fields["reasoning_effort"] = "high"
        if streamed:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            chunks = create(**fields, stream=True, stream_options={"include_usage": True})
            _read(map(state.handle_chunk, chunks), on_event)
            completion = state.current_completion_snapshot
        else:
            completion = create(**fields)
        message = completion.choices[0].message
        messages.append(message.model_dump(exclude={"reasoning_content"}))
        calls = []
        for call in message.tool_calls or []:
            calls.append((call.function.name, json.loads(call.function.arguments)))
            result = look_up(**calls[-1][1])
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        turn = Turn(getattr(message, "reasoning", ""), message.content or "", calls)
        usage = completion.usage
        yield Seen(turn, usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens)


def anthropic_messages(url, extra_bodies, streamed, on_event):
    client = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0, timeout=120)
    messages = [{"role": "user", "content": QUESTION}]
    for number, extra_body in enumerate(extra_bodies):
        billing = f"x-anthropic-billing-header: cc_version=2; cch={number};"
        fields = {
            "model": "",
            "system": [{"type": "text", "text": text} for text in (billing, SYSTEM)],
            "messages": messages,
            "tools": [{"name": TOOL_NAME, "description": DESCRIPTION, "input_schema": SCHEMA}],
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
        }
        counted = client.messages.count_tokens(**fields).input_tokens
        fields |= {"max_tokens": MAX_TOKENS, "extra_body": extra_body}
        if streamed:
            with client.messages.stream(**fields) as stream:
                _read(stream, on_event)
                message = stream.get_final_message()
        else:
            message = client.messages.create(**fields)
        uses = [block for block in message.content if block.type == "tool_use"]
        assert message.stop_reason == ("tool_use" if uses else "end_turn")
        results = [
            {"type": "tool_result", "tool_use_id": use.id, "content": look_up(**use.input)}
            for use in uses
        ]
        messages.append({"role": "assistant", "content": message.content})
        messages.append({"role": "user", "content": results})
        turn = Turn(
            "".join(block.thinking for block in message.content if block.type == "thinking"),
            "".join(block.text for block in message.content if block.type == "text"),
            [(use.name, use.input) for use in uses],
        )
        cached = message.usage.cache_read_input_tokens
        assert counted == message.usage.input_tokens + cached
        yield Seen(turn, counted, cached)


def _seen_of(output, usage):
    def text_of(kind):
        return "".join(part.text for item in output if item.type == kind for part in item.content)

    calls = [item for item in output if item.type == "function_call"]
    parsed = [(call.name, json.loads(call.arguments)) for call in calls]
    turn = Turn(text_of("reasoning"), text_of("message"), parsed)
    return Seen(turn, usage.input_tokens, usage.input_tokens_details.cached_tokens)


def openai_responses(url, extra_bodies, streamed, on_event):
    client = _openai_client(url)
    items = [{"role": "user", "content": QUESTION}]
    for extra_body in extra_bodies:
        fields = {
            "model": "",
            "instructions": SYSTEM,
            "input": items,
            "tools": [{"type": "function", "strict": False} | CHAT_TOOL["function"]],
            "reasoning": {"effort": "high"},
            "max_output_tokens": MAX_TOKENS,
            "store": False,
            "extra_body": extra_body,
        }
        if streamed:
            with client.responses.stream(**fields) as stream:
                _read(stream, on_event)
                response = stream.get_final_response()
        else:
            response = client.responses.create(**fields)
        items += response.output
        for call in response.output:
            if call.type == "function_call":
                output = look_up(**json.loads(call.arguments))
                items.append(
                    {"type": "function_call_output", "call_id": call.call_id, "output": output}
                )
        yield _seen_of(response.output, response.usage)


def openai_agents(url, extra_bodies, streamed, on_event):
    """The agent runs the loop itself, over the Responses API and with strict tools."""
    agents.set_tracing_disabled(True)
    turns = count()

    class NextTurn(agents.AgentHooks):
        async def on_llm_end(self, context, agent, response):
            if (number := next(turns) + 1) < len(extra_bodies):
                agent.model_settings.extra_body = extra_bodies[number]

    async def run():
        async with _openai_client(url, openai.AsyncOpenAI) as client:
            (model,) = (await client.models.list()).data
            agent = agents.Agent(
                name="planner",
                instructions=SYSTEM,
                model=model.id,
                tools=[agents.function_tool(look_up)],
                hooks=NextTurn(),
                model_settings=agents.ModelSettings(
                    reasoning={"effort": "high"}, extra_body=extra_bodies[0]
                ),
            )
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
            if not streamed:
                return await agents.Runner.run(agent, QUESTION, run_config=config)
            result = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
            async for _ in result.stream_events():
                on_event()
            return result

    return [_seen_of(each.output, each.usage) for each in asyncio.run(run()).raw_responses]


CLIENTS = [chat_completions, anthropic_messages, openai_responses, openai_agents]
