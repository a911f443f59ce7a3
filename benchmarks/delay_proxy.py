"""A TCP proxy on loopback that behaves like a distant link: delay_proxy.py PORT TARGET_PORT ROUND_TRIP_MS."""

import asyncio
import collections
import sys

# At most this much is on its way in each direction of a connection: 100 MiB/s at a 20 ms round trip.
WINDOW = 1 << 20


class End(asyncio.Protocol):
    """One side of a proxied connection. What it receives reaches `peer` after `delay`."""

    def __init__(self, delay, peer=None):
        self.delay = delay
        self.peer = peer
        self.transport = None
        self.travelling = collections.deque()
        self.size = 0
        self.congested = False

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.travelling.append(data)
        self.size += len(data)
        asyncio.get_running_loop().call_later(self.delay, self.deliver)
        self.regulate()

    def connection_lost(self, _):
        self.data_received(b"")

    def deliver(self):
        data = self.travelling.popleft()
        self.size -= len(data)
        if self.peer is None or self.peer.transport.is_closing():
            return
        if data:
            self.peer.transport.write(data)
            self.regulate()
        else:
            self.peer.transport.close()

    def regulate(self):
        if self.peer is None or self.size >= WINDOW or self.peer.congested:
            self.transport.pause_reading()
        else:
            self.transport.resume_reading()

    def pause_writing(self):
        self.congested = True

    def resume_writing(self):
        self.congested = False
        self.peer.regulate()


class Entrance(End):
    def __init__(self, delay, target_port):
        super().__init__(delay)
        self.target_port = target_port

    def connection_made(self, transport):
        super().connection_made(transport)
        self.regulate()
        self.connecting = asyncio.create_task(self.connect())

    async def connect(self):
        loop = asyncio.get_running_loop()
        try:
            _, self.peer = await loop.create_connection(
                lambda: End(self.delay, self), "127.0.0.1", self.target_port
            )
        except OSError:
            self.transport.close()
        self.regulate()


async def serve(port, target_port, round_trip_ms):
    loop = asyncio.get_running_loop()
    entrance = lambda: Entrance(round_trip_ms / 2000, target_port)  # noqa: E731
    server = await loop.create_server(entrance, "127.0.0.1", port, backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(*map(int, sys.argv[1:])))
