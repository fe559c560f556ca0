"""python examples/client.py [HOST:PORT], against a running `splitserve up`."""

import asyncio
import sys

from splitserve.client import AsyncClient, Client, Message

ADDRESS = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}},
    "required": ["city"],
    "additionalProperties": False,
}


def question(country: str) -> list[Message]:
    return [{"role": "user", "content": f"What is the capital of {country}?"}]


async def ask_together(*countries: str) -> None:
    async with AsyncClient(ADDRESS) as client:
        asking = (client.generate(question(c), json_schema=CITY, temperature=0) for c in countries)
        for (answer,) in await asyncio.gather(*asking):
            print(answer.text)


with Client(ADDRESS) as client:
    for reply in client.stream(question("France"), max_tokens=16, timeout=60):
        print(reply.text, end="", flush=True)
    print()

asyncio.run(ask_together("Italy", "Japan"))
