"""Fields that many calls' requests have in common, which are sent and checked only once."""

import asyncio
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, TypeVar

from google.protobuf.message import Message

from splitserve.rpc.multiplex.frames import Outbox
from splitserve.rpc.offload import offload
from splitserve.rpc.wire import parse_request

Derived = TypeVar("Derived")


class SharedPart:
    """Some fields of a request, as the caller has them. Calls share it by naming one object."""

    def __init__(self, fields: Message) -> None:
        self.data = fields.SerializeToString()


class SentParts:
    """The parts that the server of one stream holds. It holds each while a call names it."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._next_numbers = count()
        self._numbers: dict[SharedPart, int] = {}
        self._users: Counter[SharedPart] = Counter()

    def hold(self, part: SharedPart) -> int:
        """Sends a part unless the server has it, and returns its number."""
        if part not in self._numbers:
            self._numbers[part] = next(self._next_numbers)
            self._outbox.add(len(part.data), part_number=self._numbers[part], part=part.data)
        self._users[part] += 1
        return self._numbers[part]

    def release(self, part: SharedPart) -> None:
        self._users[part] -= 1
        if not self._users[part]:
            del self._users[part]
            self._outbox.add(part_number=self._numbers.pop(part), forget_part=True)


class ReceivedPart:
    """The same fields as the server has them, with what its handler has made of them."""

    def __init__(self, request_type: type[Message], data: bytes) -> None:
        self._request_type = request_type
        self._data = data
        self._derived: dict[Callable[[Any], Any], Any] = {}
        self._deriving = asyncio.Lock()

    async def derive(self, function: Callable[[Any], Derived]) -> Derived:
        """Returns `function(fields)`, which runs only for the first call that asks."""
        async with self._deriving:
            if function not in self._derived:
                fields = await parse_request(self._request_type, self._data)
                self._derived[function] = await offload(len(self._data), partial(function, fields))
        derived: Derived = self._derived[function]
        return derived
