"""A real Valkey on loopback."""

import os
import socket
import subprocess

from redis.asyncio import Redis

from .plugins import entry
from .waiting import program, until

SYNCED = {"crossReplicaSyncerPluginRef": "redis-state-syncer"}


class Store:
    """Set STORE_SERVER to test against another build, such as redis-server."""

    def __init__(self, stack, *options, port_option="--port"):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"
        self.plugin = entry("redis-state-syncer", url=self.url)
        self.client = Redis(host="127.0.0.1", port=self.port, protocol=2)
        stack.push_async_callback(self.client.aclose)
        self._stack = stack
        self._options = [*options, port_option, str(self.port), "--bind", "127.0.0.1", "--save", ""]

    async def start(self):
        command = [program(os.environ.get("STORE_SERVER", "valkey-server")), *self._options]
        directory = self._stack.directory
        with (directory / "store.log").open("wb") as log:
            self.process = subprocess.Popen(command, stdout=log, cwd=directory)
        self._stack.callback(self.kill)
        await until(lambda: "Ready to accept" in (directory / "store.log").read_text())
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()
