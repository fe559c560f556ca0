"""A Redis pipeline whose results are read by name, and not by their place in a list."""

from typing import Any

import redis.asyncio as redis


class Result:
    """One command's result. It has a `value` once its batch has been executed."""

    value: Any


class Batch:
    """Sends many commands in one round trip."""

    def __init__(self, client: redis.Redis, is_transaction: bool) -> None:
        self._pipeline: Any = client.pipeline(transaction=is_transaction)
        self._results: list[Result] = []

    def add(self, *command: str | bytes | int) -> Result:
        self._pipeline.execute_command(*command)
        result = Result()
        self._results.append(result)
        return result

    async def execute(self) -> None:
        values = await self._pipeline.execute()
        for result, value in zip(self._results, values, strict=True):
            result.value = value
