"""Learns how many tokens a cache holds, from how full its gauge is with what is running."""

from epp.api import Reading

_KEEP = 0.98  # of the past, at each sample
_STATED_WEIGHT = 0.25  # the stated size counts as one sample of a cache this full
_LEAST_USAGE = 0.1  # below it, rounding to the engine's blocks would decide
_USUAL_OUTPUT = 512


class Capacity:
    """One cache's size in the picker's own tokens, which may be estimates.

    The size that an engine states can be far from that: estimates are off by a tokenizer's
    density, and some models keep less than a block for each block of tokens.
    """

    def __init__(self, stated: int) -> None:
        self.stated = self.tokens = stated
        self._held, self._usage = stated * _STATED_WEIGHT, _STATED_WEIGHT
        self._outputs, self._squared_outputs = float(_USUAL_OUTPUT), 2.0 * _USUAL_OUTPUT**2

    @property
    def output(self) -> int:
        """The tokens that a running request has generated, on average.

        Long answers run for longer, so they are met more often than their share of requests.
        """
        return round(self._squared_outputs / self._outputs / 2)

    def learn_output(self, tokens: int) -> None:
        self._outputs = self._outputs * _KEEP + tokens
        self._squared_outputs = self._squared_outputs * _KEEP + tokens**2

    def learn(self, reading: Reading, requests: int, prompt_tokens: int) -> None:
        """Take a fresh reading, beside the requests that this picker has running there."""
        usage, running = reading.kv_usage, reading.running
        if usage is None or not _LEAST_USAGE < usage <= 1 or reading.waiting or running is None:
            return
        # Otherwise the gauge is about other requests: a peer's, another client's or earlier ones.
        if requests and abs(running - requests) <= requests / 10:
            self._held = self._held * _KEEP + prompt_tokens + requests * self.output
            self._usage = self._usage * _KEEP + usage
            self.tokens = round(self._held / self._usage)
