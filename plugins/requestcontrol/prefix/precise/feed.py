"""The ZeroMQ sockets. They outlive a plugin briefly, so that a reload loses no event."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import zmq
from zmq.asyncio import Context, Socket

from epp.api import Endpoint, Endpoints, LabelSelector

from .adapters import learn_adapters
from .events import MAX_BATCH_BYTES
from .index import Index
from .intake import Intake
from .params import Events
from .sources import Directory, Ports

HANDOVER = 1.0
"""Seconds for which the sockets wait for the next instance."""
QUIET = 10.0
"""Seconds without events after which a pod is asked whether any were missed."""
RELABEL = 5.0
"""Seconds between two looks at the endpoints' labels, whose changes no hook announces."""
_REPLAY_TIMEOUT = 2.0
_RETRY = 0.5
_REPLAY_QUEUE = 10_001  # all that vLLM keeps: it drops what a slow reader has no room for


class Feed:
    """The ZeroMQ sockets on which events arrive. They outlive a reload."""

    intake: Intake

    def __init__(self, index: Index) -> None:
        self._index = index
        self._config = Events()
        self._directory = Directory(())
        self._ports: dict[Endpoint, Ports] = {}
        self._pool: Callable[[], Endpoints] = tuple
        self._task: asyncio.Task[None] | None = None
        self._closing: asyncio.TimerHandle | None = None
        self._users = 0
        self.pool_changed = asyncio.Event()

    async def serve(self, config: Events, intake: Intake, pool: Callable[[], Endpoints]) -> None:
        self.intake, self._pool = intake, pool
        if self._closing:
            self._closing.cancel()
        if not self._task or self._task.done() or self._task.cancelling() or config != self._config:
            self._config = config
            self._task = asyncio.create_task(self._run(self._task))
        self._users += 1
        try:
            await asyncio.shield(self._task)
        finally:
            self._users -= 1
            if not self._users:
                self._closing = asyncio.get_running_loop().call_later(HANDOVER, self._task.cancel)

    async def _run(self, previous: asyncio.Task[None] | None) -> None:
        if previous:
            previous.cancel()
            await asyncio.wait([previous])
        self._ports = {}
        followers: dict[Endpoint, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            group.create_task(self._index.sweep(self.intake.metrics.size.set))
            group.create_task(learn_adapters(self._index))
            if self._config.zmq_endpoint:
                group.create_task(self._persist(self._listen))
            while True:
                self.pool_changed.clear()
                self._read_pool()
                wanted = self._to_follow() if self._config.connects else set()
                for endpoint in followers.keys() - wanted:
                    followers.pop(endpoint).cancel()
                for endpoint in wanted - followers.keys():
                    follow = partial(self._follow, self._ports[endpoint])
                    followers[endpoint] = group.create_task(self._persist(follow))
                await self._until_changed()

    async def _until_changed(self) -> None:
        selects = self._config.pod_discovery_config.pod_label_selector
        with suppress(TimeoutError):
            async with asyncio.timeout(RELABEL if selects else None):
                await self.pool_changed.wait()

    def _read_pool(self) -> None:
        endpoints, config = self._pool(), self._config.pod_discovery_config
        self._directory = Directory(endpoints)
        for endpoint in self._index.streams.keys() - set(endpoints):
            self._index.drop(endpoint)
        self._ports = {
            e: self._ports.get(e) or Ports(e, config, self._directory.rank(e)) for e in endpoints
        }

    def _to_follow(self) -> set[Endpoint]:
        selector = self._config.pod_discovery_config.pod_label_selector
        matches = LabelSelector.parse(selector).matches
        wanted = {endpoint for endpoint in self._ports if matches(endpoint.labels)}
        if self._ports and not wanted:
            self.intake.warn(f"no endpoint matches the podLabelSelector {selector}; correct it")
        for endpoint in () if self._config.zmq_endpoint else self._ports.keys() - wanted:
            self._index.forget(endpoint)  # or what it held when last heard would count for good
        return wanted

    async def _persist(self, work: Callable[[], Awaitable[None]]) -> None:
        with _counted_in(self.intake.metrics.subscribers.add):
            while True:
                try:
                    await work()
                except zmq.ZMQError as error:
                    self.intake.warn(f"{error}; retrying, with the approximate index meanwhile")
                    await asyncio.sleep(_RETRY)

    async def _listen(self) -> None:
        address = self._config.zmq_endpoint
        with _socket(zmq.SUB, address) as socket:
            socket.subscribe(self._config.topic_filter)
            socket.bind(address)
            while True:
                await self._take(await socket.recv_multipart(), None)

    async def _follow(self, ports: Ports) -> None:
        await ports.ask()
        addresses = ports.events()
        with _socket(zmq.SUB, ports.endpoint.address) as socket:
            socket.subscribe(b"")
            for address in set(addresses.values()):
                socket.connect(address)
            while ports.events() == addresses:
                for rank in addresses:
                    if stream := self._index.stream(ports.endpoint, rank):
                        await self.intake.catch_up(stream, partial(_replay, ports, rank))
                while await socket.poll(int(QUIET * 1000)):
                    await self._take(await socket.recv_multipart(), ports)

    async def _take(self, frames: list[bytes], ports: Ports | None) -> None:
        await self.intake.pace.pause()  # a socket with a backlog never waits
        framed = len(frames) == 3 and len(frames[1]) == 8
        batch = self.intake.decode(frames[2] if framed else b"")
        if batch is None:
            return
        (topic, number, payload), rank = frames, batch.rank or 0
        if ports:
            rank = ports.stream_of(rank)
        elif endpoint := self._directory.find(topic, rank):
            ports = self._ports[endpoint]
        if ports and (stream := self._index.stream(ports.endpoint, rank)):
            replay = partial(_replay, ports, rank)
            self.intake.metrics.message_from(ports.endpoint)
            with _counted_in(self.intake.metrics.unapplied.add):
                await self.intake.receive(stream, int.from_bytes(number), payload, batch, replay)
        else:
            self.intake.metrics.batch("unknown_endpoint")
            self.intake.warn(
                f"the topic {topic[:200]!r} names no ready endpoint; it should be kv@IP:PORT@MODEL"
            )


@contextmanager
def _counted_in(add_to_gauge: Callable[[float], None]) -> Iterator[None]:
    add_to_gauge(1)
    try:
        yield
    finally:
        add_to_gauge(-1)


def _socket(kind: int, address: str) -> Socket:
    socket = Context.instance().socket(kind)
    socket.linger = 0
    socket.ipv6 = "[" in address
    socket.maxmsgsize = 4 * MAX_BATCH_BYTES  # past this, ZeroMQ drops the connection
    socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, 30
    return socket


async def _replay(ports: Ports, rank: int, start: int) -> AsyncGenerator[tuple[int, bytes], None]:
    await ports.ask()
    address = ports.replay(rank)
    if address is None:
        raise ConnectionError("the engine has no replay socket")
    with _socket(zmq.DEALER, address) as socket:
        socket.rcvhwm = _REPLAY_QUEUE
        socket.connect(address)
        await socket.send_multipart([b"", start.to_bytes(8)])
        while await socket.poll(int(_REPLAY_TIMEOUT * 1000)):
            frames = await socket.recv_multipart()  # older releases send no topic
            if len(frames) < 3 or len(frames[-2]) != 8:
                break
            number = int.from_bytes(frames[-2], signed=True)
            if number < 0:
                return
            yield number, frames[-1]
    raise ConnectionError("the replay did not finish")
