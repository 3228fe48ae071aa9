"""An engine's side of KV events, on loopback."""

import asyncio
import socket
import time

import zmq
from msgspec import msgpack
from zmq.asyncio import Context


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def stored(hashes, tokens, parent=None, **more):
    return {
        "type": "BlockStored",
        "block_hashes": hashes,
        "parent_block_hash": parent,
        "token_ids": list(tokens),
        "block_size": len(tokens) // len(hashes),
        **more,
    }


def removed(*hashes, **more):
    return {"type": "BlockRemoved", "block_hashes": hashes, **more}


def payload(*events, rank=0):
    return msgpack.encode([time.time(), events, rank])


class Publisher:
    """It binds, unless given an address to connect to."""

    def __init__(self, topic="", connect=None):
        self.topic, self.history = topic.encode(), []
        self._socket = Context.instance().socket(zmq.XPUB)
        self._replays = Context.instance().socket(zmq.ROUTER)
        self.replay_port = self._replays.bind_to_random_port("tcp://127.0.0.1")
        if connect:
            self._socket.connect(connect)
        else:
            self.port = self._socket.bind_to_random_port("tcp://127.0.0.1")
        self._task = asyncio.create_task(self._replay())

    async def subscribed(self):
        async with asyncio.timeout(20):
            while (await self._socket.recv())[0] != 1:
                pass

    async def send(self, *events, lost=False):
        self.history.append(payload(*events))
        if not lost:
            await self.send_frames(
                self.topic, (len(self.history) - 1).to_bytes(8), self.history[-1]
            )

    async def send_frames(self, *frames):
        await self._socket.send_multipart(frames)

    def close(self):
        self._task.cancel()
        self._socket.close(0)
        self._replays.close(0)

    async def _replay(self):
        while True:
            peer, _, start = await self._replays.recv_multipart()
            for number, batch in list(enumerate(self.history))[int.from_bytes(start) :]:
                await self._replays.send_multipart(
                    [peer, b"", self.topic, number.to_bytes(8), batch]
                )
            await self._replays.send_multipart([peer, b"", b"", b"\xff" * 8, b""])
