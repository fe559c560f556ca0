"""Streams one answer, and then asks for two JSON answers at once.

With `splitserve up` running: python examples/client.py [HOST:PORT]
"""

import asyncio
import sys

from splitserve.client import AsyncClient, Client, Message

ADDRESS = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"
CITY_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}},
    "required": ["city"],
    "additionalProperties": False,
}


def question(country: str) -> list[Message]:
    return [{"role": "user", "content": f"What is the capital of {country}?"}]


async def ask_together(*countries: str) -> None:
    async with AsyncClient(ADDRESS) as client:
        calls = [
            client.generate(question(country), json_schema=CITY_SCHEMA, temperature=0)
            for country in countries
        ]
        # Each call returns a list of `n` answers, and `n` is 1 by default.
        for answers in await asyncio.gather(*calls):
            print(answers[0].text)


with Client(ADDRESS) as client:
    for reply in client.stream(question("France"), max_tokens=16, timeout=60):
        print(reply.text, end="", flush=True)
    print()

asyncio.run(ask_together("Italy", "Japan"))
