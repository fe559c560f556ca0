"""A replica's role, which may change while it runs.

Both roles run the same engine on the same cache, and every replica has both services. A role only
says what routers should send it, so a switch loads nothing.
"""

import asyncio

from splitserve.engine.engine import Engine
from splitserve.errors import UserError
from splitserve.v1.registry_pb2 import ROLE_DECODE, ReplicaInfo, Role

_POLL_SECONDS = 0.05


class RoleSwitch:
    def __init__(self, info: ReplicaInfo, engine: Engine, why_not_decode: str | None) -> None:
        """It changes `info.role`, which the services and the reports read."""
        self.switches = 0
        self._info = info
        self._engine = engine
        self._why_not_decode = why_not_decode
        self._has_switched = asyncio.Event()

    def switch_to(self, role: "Role.ValueType") -> None:
        if role == self._info.role:
            return
        if role == ROLE_DECODE and self._why_not_decode:
            raise UserError(
                f"{self._info.worker_id} stays a prefill worker. {self._why_not_decode}"
            )
        self._info.role = role
        self.switches += 1
        self._has_switched.set()

    async def move_answers_away(self) -> None:
        """After a switch to prefill, ends each answer as soon as no transfer is writing to it."""
        while await self._has_switched.wait():
            self._has_switched.clear()
            while self._info.role != ROLE_DECODE and self._engine.has_answers:
                self._engine.dismiss_answers()
                await asyncio.sleep(_POLL_SECONDS)
