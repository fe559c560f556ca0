"""Makes the router's messages of a conversation that a dialect lists block by block."""

from dataclasses import dataclass, field

from splitserve.v1.router_pb2 import GenerateRequest, ToolCall

# This goes between the parts of one turn, as in DeepSeek's own API.
PART_SEPARATOR = "\n\n"


@dataclass
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    reasonings: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    # A tool's turn is the result of this call.
    call_id: str = ""


class Turns:
    """Neighbouring blocks of one role become one message."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    @property
    def has_begun(self) -> bool:
        """Whether anything but system text has come."""
        return any(turn.role != "system" for turn in self._turns[-1:])

    def add_text(self, role: str, text: str) -> None:
        self._current(role).texts.append(text)

    def add_reasoning(self, reasoning: str) -> None:
        self._current("assistant").reasonings.append(reasoning)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        self._current("assistant").calls.append(
            ToolCall(id=call_id, name=name, arguments=arguments)
        )

    def add_result(self, call_id: str, texts: list[str]) -> None:
        self._turns.append(_Turn("tool", texts, call_id=call_id))

    def write_to(self, request: GenerateRequest) -> None:
        for turn in self._turns:
            request.messages.add(
                role=turn.role,
                content=PART_SEPARATOR.join(turn.texts),
                reasoning=PART_SEPARATOR.join(filter(None, turn.reasonings)),
                tool_calls=turn.calls,
                tool_call_id=turn.call_id,
            )

    def _current(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]
