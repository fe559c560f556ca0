"""The network between in-process services, which a test can pause or cut around any one of them.

Every gRPC connection runs through a TCP relay that knows the services at its two ends. A fault of
either end therefore holds for the calls that it makes as well as for those that it takes. Use all
of this only on the event loop.
"""

import asyncio
import contextvars
import socket
from unittest import mock

import grpc

from tests.support.harness.loop import CURRENT_PROCESS

# A relay and the service behind it have the same port on these two loopback addresses. A worker
# can advertise another host than the one that it listens on, but not another port.
RELAY_HOST = "127.0.0.2"
SERVICE_HOST = "127.0.0.3"

_OPEN_CHANNEL = grpc.aio.insecure_channel
_INTERFACES_BY_ADDRESS = {}


def routing_through_relays():
    """During a `with` block, a channel from one service to another gets a relay of its own."""

    def open_channel(address, *arguments, **options):
        process = CURRENT_PROCESS.get()
        if process and address in _INTERFACES_BY_ADDRESS:
            address = process.interface.relay_to(_INTERFACES_BY_ADDRESS[address]).address
        return _OPEN_CHANNEL(address, *arguments, **options)

    return mock.patch.object(grpc.aio, "insecure_channel", open_channel)


class Interface:
    """One service's attachment to the network. Callers know the service by `address`."""

    def __init__(self):
        # While it is paused no byte passes, and while it is cut every connection is dropped.
        self.is_paused = False
        self.is_cut = False
        self.relays = []
        self._relays_by_peer = {}
        # This relay serves callers that are not services, such as a test's own clients.
        public = _Relay([self])
        self.address = public.address
        self.port = public.port
        _INTERFACES_BY_ADDRESS[self.address] = self

    def relay_to(self, peer):
        if peer not in self._relays_by_peer:
            self._relays_by_peer[peer] = _Relay([self, peer])
        return self._relays_by_peer[peer]

    def set_paused(self, is_paused):
        self.is_paused = is_paused
        self._update()

    def set_cut(self, is_cut):
        self.is_cut = is_cut
        self._update()

    async def close(self):
        del _INTERFACES_BY_ADDRESS[self.address]
        self.set_cut(True)
        for relay in self.relays:
            await relay.close()

    def _update(self):
        for relay in self.relays:
            for side in list(relay.sides):
                side.update()


class _Relay:
    """Passes connections on to the service at the last of its `ends`."""

    def __init__(self, ends):
        self.ends = ends
        self.sides = set()
        self._listener = socket.create_server((RELAY_HOST, 0))
        self._listener.setblocking(False)
        self.port = self._listener.getsockname()[1]
        self.address = f"{RELAY_HOST}:{self.port}"
        for end in ends:
            end.relays.append(self)
        # The relay belongs to no process, not even to the one whose channel it was made for.
        self._accepting = asyncio.create_task(self._accept(), context=contextvars.Context())

    async def close(self):
        self._accepting.cancel()
        await asyncio.gather(self._accepting, return_exceptions=True)
        self._listener.close()

    async def _accept(self):
        loop = asyncio.get_running_loop()
        while True:
            connection, _ = await loop.sock_accept(self._listener)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _, caller = await loop.connect_accepted_socket(lambda: _Side(self), connection)
            try:
                _, service = await loop.create_connection(
                    lambda: _Side(self), SERVICE_HOST, self.ends[-1].port
                )
            except OSError:
                caller.transport.abort()
                continue
            caller.other = service
            service.other = caller
            caller.update()
            service.update()


class _Side(asyncio.Protocol):
    """One of a relayed connection's two sockets. What it reads is written to the other."""

    def __init__(self, relay):
        self.other = None
        self.is_full = False
        self.is_lost = False
        self._relay = relay
        # These bytes came while the relay was paused, or before the other socket existed.
        self._unsent = b""

    def update(self):
        if self.transport.is_closing():
            return
        ends = self._relay.ends
        if any(end.is_cut for end in ends):
            self.transport.abort()
        elif any(end.is_paused for end in ends) or not self.other:
            self.transport.pause_reading()
        elif self.other.is_lost:
            self.transport.close()
        else:
            self._forward()

    def _forward(self):
        unsent = self._unsent
        self._unsent = b""
        if unsent and not self.other.transport.is_closing():
            self.other.transport.write(unsent)
        if self.other.is_full:
            self.transport.pause_reading()
        else:
            self.transport.resume_reading()

    def connection_made(self, transport):
        self.transport = transport
        self._relay.sides.add(self)

    def connection_lost(self, error):
        self.is_lost = True
        self._relay.sides.remove(self)
        if self.other:
            self.other.update()

    def data_received(self, data):
        self._unsent += data
        self.update()

    def pause_writing(self):
        self.is_full = True
        self.other.update()

    def resume_writing(self):
        self.is_full = False
        self.other.update()
