"""What each endpoint still has to do, and how fast it has been seen to do it."""

from dataclasses import dataclass

from epp.api import Endpoint

FIRST_GUESS = 50e-6  # seconds for a token of prefill, until there are samples
# Beside tokens, a request costs something however short it is, or unreadable.
LEAST_WORK = 16.0
_FIRST_OUTPUT_GUESS = 512.0  # tokens
_LONGEST_OUTPUT = 32_768  # that is believed, so that one wild count does not skew the mean
_ATTENTION_DOUBLES_AT = 32_768
_KEEP = 0.99  # of the past, at each sample
_POOL_WEIGHT = 5  # samples' worth of belief that an endpoint is like the pool


def prefill_work(size: int, matched: int) -> float:
    """Uncached tokens, each weighted by the context it attends to."""
    return LEAST_WORK + (size - matched) * (1 + (size + matched) / (2 * _ATTENTION_DOUBLES_AT))


class Line:
    """A fit of y = base + slope * x by least squares, forgetting slowly. Neither is negative."""

    def __init__(self, slope: float = 0.0) -> None:
        self.base, self.slope = 0.0, slope
        self.samples = self._x = self._y = self._xx = self._xy = 0.0

    def at(self, x: float) -> float:
        return self.base + self.slope * x

    @property
    def mean_square(self) -> float:
        return self._xx / self.samples

    def learn(self, x: float, y: float) -> None:
        self.samples = n = self.samples * _KEEP + 1
        self._x, self._xx = self._x * _KEEP + x, self._xx * _KEEP + x * x
        self._y, self._xy = self._y * _KEEP + y, self._xy * _KEEP + x * y
        mean_x, mean_y = self._x / n, self._y / n
        # While x has hardly varied, the samples say little of the slope, and the old one holds.
        doubt = 0.01 * self.mean_square / n + 1e-9
        spread, together = self._xx / n - mean_x**2, self._xy / n - mean_x * mean_y
        slope = (together + doubt * self.slope) / (spread + doubt)
        self.slope = max(0.0, min(slope, mean_y / mean_x) if mean_x else slope)
        self.base = max(0.0, mean_y - self.slope * mean_x)


@dataclass(slots=True)
class Server:
    """One endpoint's outstanding work, and its learned speed."""

    pace: float = 1.0
    """Its time for some work over that of its base model's endpoints: 2 is half speed."""
    backlog: float = 0.0
    """The work of the requests that await their first token."""
    backlog_since: float = 0.0
    """When the oldest of those is thought to have started."""
    waiting: int = 0
    context: int = 0
    """The tokens of all its requests: their prompts, and the output expected of them."""
    _peers: tuple[int, int, int] = (0, 0, 0)
    """Other replicas' part of `waiting`, `backlog` and `context`."""
    _samples: float = 0.0
    _base_model: str = ""

    def runs(self, base_model: str) -> None:
        """Its pace with one model says nothing of its pace with the next."""
        if base_model != self._base_model:
            self._base_model, self.pace, self._samples = base_model, 1.0, 0.0

    def own_load(self) -> tuple[int, int, int]:
        waiting, backlog, context = self._peers
        own = self.waiting - waiting
        return own, round(self.backlog - backlog) if own else 0, self.context - context

    def set_peer_load(self, waiting: int, backlog: int, context: int, now: float) -> None:
        old_waiting, old_backlog, old_context = self._peers
        if not self.waiting or backlog < old_backlog:  # a prefill has just begun
            self.backlog_since = now
        self._peers = waiting, backlog, context
        self.waiting += waiting - old_waiting
        self.backlog = self.backlog + backlog - old_backlog if self.waiting else 0.0
        self.context += context - old_context

    def wait(self, rate: float, now: float) -> float:
        """Seconds until a new request's prefill would start. Overdue work keeps a tenth."""
        whole = rate * self.backlog
        return max(0.1 * whole, whole - (now - self.backlog_since))

    def enqueue(self, work: float, now: float) -> None:
        if not self.waiting:
            self.backlog_since = now
        self.waiting += 1
        self.backlog += work

    def dequeue(self, work: float, now: float) -> None:
        self.waiting -= 1
        self.backlog = self.backlog - work if self.waiting else 0.0
        self.backlog_since = now

    def learn(self, work: float, seconds: float, pool: Line, rate: float) -> None:
        # A mean of ratios, each limited: one wait for memory must not mark a server as slow.
        expected = pool.base + rate * work
        ratio = min(max(seconds / expected, self.pace / 2), self.pace * 2)
        self._samples = self._samples * _KEEP + 1
        self.pace *= (ratio / self.pace) ** (1 / (self._samples + _POOL_WEIGHT))


class LatencyModel:
    """Learned latencies, and each endpoint's `Server`. Each base model has its own: see `of`."""

    def __init__(self) -> None:
        self.servers: dict[Endpoint, Server] = {}
        self.first_token = Line(FIRST_GUESS)
        """Seconds, by the work ahead of a request and its own."""
        self.token_gap = Line()
        """Seconds for each later token, by the context that the endpoint holds."""
        self.decode = Line()
        """Seconds for all later tokens, by the same."""
        self.typical_size = 0.0
        """The mean of what a request adds to an endpoint's context."""
        self.typical_output = _FIRST_OUTPUT_GUESS
        """The mean tokens of the answers that were observed."""
        self._by_base_model: dict[str, LatencyModel] = {}

    def of(self, endpoint: Endpoint) -> "LatencyModel":
        """The latencies of its base model. While that is unknown, they are this object's own."""
        if not (name := endpoint.base_model):
            return self
        if name not in self._by_base_model:
            in_use = {e.base_model for e in self.servers}
            self._by_base_model = {k: v for k, v in self._by_base_model.items() if k in in_use}
            self._by_base_model[name] = LatencyModel()
        return self._by_base_model[name]

    @property
    def rate(self) -> float:
        """Seconds for a unit of work. Never 0, or all endpoints would look alike."""
        return max(self.first_token.slope, FIRST_GUESS / 100)

    def learn_first_token(self, server: Server, work: float, seconds: float) -> None:
        expected = self.first_token.base + self.rate * work
        self.first_token.learn(work, min(seconds, 3 * expected))
        server.learn(work, seconds, self.first_token, self.rate)

    def learn_output(self, tokens: int) -> None:
        self.typical_output += (min(tokens, _LONGEST_OUTPUT) - self.typical_output) / 20
