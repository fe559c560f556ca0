"""Gateways and routers as tasks of one event loop: they start, drain and are cancelled cleanly."""

import asyncio
import socket

import pytest

from splitserve.config import GatewayConfig, RouterConfig, Timeouts
from splitserve.gateway.app import run_gateway
from splitserve.router.serve import run_router
from splitserve.rpc.lifecycle import InProcessSupervisor

TIMEOUTS = Timeouts(drain_timeout=0.2)


class Service:
    def __init__(self, run, config):
        self.supervisor = InProcessSupervisor()
        self.task = asyncio.create_task(run(config, self.supervisor))

    async def port(self):
        address = await self.supervisor.address
        return int(address.rpartition(":")[2])

    async def cancel(self):
        self.task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await self.task

    async def drain(self):
        self.supervisor.wind_down()
        await self.task


async def start_pair(router_port=0, gateway_port=0):
    router = Service(run_router, RouterConfig(grpc_port=router_port, timeouts=TIMEOUTS))
    routers = (await router.supervisor.address,)
    config = GatewayConfig(routers=routers, port=gateway_port, timeouts=TIMEOUTS)
    return router, Service(run_gateway, config)


async def post_completion(port, body, length):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: {length}\r\n\r\n"
    writer.write(head.encode() + body)
    return reader, writer


async def is_closed_unanswered(reader):
    try:
        return await reader.read() == b""
    except ConnectionResetError:
        return True


@pytest.mark.parametrize("stop", [Service.cancel, Service.drain])
def test_stopped_services_leave_no_port_connection_task_or_traceback(stop, caplog):
    async def serve_and_stop(router_port, gateway_port):
        router, gateway = await start_pair(router_port, gateway_port)
        router_port = await router.port()
        gateway_port = await gateway.port()
        # This request's body never comes, so it is still open when the gateway stops.
        open_reader, open_writer = await post_completion(gateway_port, b"{", length=2)
        body = b'{"prompt": "Hello"}'
        reader, writer = await post_completion(gateway_port, body, len(body))
        assert b"503" in await reader.readline()
        await reader.readuntil(b"No decode worker is ready.")

        await stop(router)
        await stop(gateway)
        assert await is_closed_unanswered(open_reader)
        writer.close()
        open_writer.close()
        for port in (router_port, gateway_port):
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("127.0.0.1", port))
        return router_port, gateway_port

    async def check():
        async with asyncio.timeout(60):
            ports, _ = await asyncio.gather(serve_and_stop(0, 0), serve_and_stop(0, 0))
            await serve_and_stop(*ports)
        await asyncio.sleep(0.05)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(check())
    assert not [record for record in caplog.records if record.exc_info]
