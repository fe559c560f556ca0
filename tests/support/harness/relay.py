"""A TCP relay, which stands for the network between two services."""

import asyncio
import contextlib

# A relay and the service behind it have the same port on these two loopback addresses. A worker
# can advertise another host than the one that it listens on, but not another port.
RELAY_HOST = "127.0.0.2"
SERVICE_HOST = "127.0.0.3"

_READ_BYTES = 1 << 16


class Relay:
    """Passes connections on to `target`, a host and a port. Use it only on the event loop."""

    def __init__(self):
        self._is_flowing = asyncio.Event()
        self._is_flowing.set()
        self._is_refusing = False
        self._writers = set()
        self._connections = set()

    async def listen(self, target=None):
        """By default the target is the relay's own port on SERVICE_HOST."""
        self._server = await asyncio.start_server(self._connect, RELAY_HOST, 0)
        self.port = self._server.sockets[0].getsockname()[1]
        self.address = f"{RELAY_HOST}:{self.port}"
        self._target = target or (SERVICE_HOST, self.port)

    def pause(self):
        self._is_flowing.clear()

    def resume(self):
        self._is_refusing = False
        self._is_flowing.set()

    def cut(self):
        """Drops every connection, and every new one until `resume`."""
        self._is_refusing = True
        self._is_flowing.set()
        for writer in self._writers:
            writer.transport.abort()

    async def close(self):
        self._server.close()
        self.cut()
        await asyncio.gather(*self._connections)

    async def _connect(self, caller_reader, caller_writer):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            self._connections.add(asyncio.current_task())
            stack.callback(self._connections.remove, asyncio.current_task())
            stack.enter_context(self._tracking(caller_writer))
            target_reader, target_writer = await asyncio.open_connection(*self._target)
            stack.enter_context(self._tracking(target_writer))
            if not self._is_refusing:
                await asyncio.gather(
                    self._forward(caller_reader, target_writer),
                    self._forward(target_reader, caller_writer),
                )

    @contextlib.contextmanager
    def _tracking(self, writer):
        self._writers.add(writer)
        try:
            yield
        finally:
            self._writers.remove(writer)
            writer.close()

    async def _forward(self, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(_READ_BYTES):
                await self._is_flowing.wait()
                writer.write(data)
                await writer.drain()
        await self._is_flowing.wait()
        writer.close()
