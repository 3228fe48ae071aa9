"""Counts the tokens that each endpoint has been sent and still has to work on."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pydantic import NonNegativeFloat, NonNegativeInt

from epp import api

from .output_length import EXPECTED_OUTPUT

USUAL_OUTPUT_TOKENS = 1000
# Used only to guess when a first token came, for streams whose body the picker does not see.
PREFILL_TOKENS_PER_SECOND = 15_928


class InFlightLoadParams(api.Params):
    """The parameters of inflight-load-producer."""

    add_estimated_output_tokens: bool = False
    """Also count the expected output, and hold a request's tokens until it ends."""
    output_ratio: NonNegativeFloat | None = None
    """Unless outlen-bucket knows better, expect so many for each input token, and not 1,000."""
    max_estimated_output_tokens: NonNegativeInt | None = None
    """A cap on that expectation, besides the request's own limit."""
    prefix_match_info_producer_name: str = ""
    """Whose matches to subtract. The default is approx-prefix-cache-producer, if there is one."""
    sync_cross_replica_state: bool = True
    """With a syncer, add the other replicas' tokens. Requests are shared either way."""


@dataclass(slots=True)
class _Charges:
    """The tokens that one request has added to endpoints, by when they are released."""

    until_first_token: list[tuple[api.Endpoint, int]]
    until_done: list[tuple[api.Endpoint, int]]
    guess: asyncio.TimerHandle | None = None


class InFlightLoadProducer(api.Producer):
    """Count the uncached tokens in flight on each endpoint."""

    params: InFlightLoadParams

    def setup(self) -> None:
        host = self.host
        self._tokens = host.reads(api.TOKENS)
        self._match = host.reads(
            api.PREFIX_MATCH, self.params.prefix_match_info_producer_name, optional=True
        )
        if self.params.add_estimated_output_tokens:
            self._expected = host.reads(EXPECTED_OUTPUT, optional=True)
        else:
            given = self.params.model_dump(by_alias=True, exclude_none=True)
            for key in sorted(given.keys() & {"outputRatio", "maxEstimatedOutputTokens"}):
                host.log.warning("%s has no effect; set addEstimatedOutputTokens: true", key)
        self._output = host.writes(api.IN_FLIGHT_LOAD)
        self._load = host.keep(dict[api.Endpoint, int])
        self._peers = host.keep(dict[api.Endpoint, int])  # their part of the load
        self._charges = api.Slot[_Charges]()
        text = "Tokens that an endpoint has been sent and still has to work on."
        labels = "endpoint_name", "namespace", "producer_name"
        gauge = api.Metric("gauge", "llm_d_epp_inflight_tokens", text, labels, max_series=20_000)
        self._gauge = host.metric(gauge)

    def produce(self, request: api.Request, endpoints: api.Endpoints) -> None:
        size, match = self._size(request), self._match.get(request)
        matched = match.matched if match else {}
        output = self._expected_output(request, size)
        self._output.set(
            request,
            api.InFlightLoad(self._load, lambda e: max(0, size - matched.get(e, 0)) + output),
        )

    def _size(self, request: api.Request) -> int:
        tokens = self._tokens.get(request)
        return tokens.count if tokens else 0

    def _expected_output(self, request: api.Request, size: int) -> int:
        if not self.params.add_estimated_output_tokens:
            return 0
        ratio = self.params.output_ratio
        usual = USUAL_OUTPUT_TOKENS if ratio is None else round(size * ratio)
        caps = (request.max_output_tokens, self.params.max_estimated_output_tokens)
        return min([self._expected.get(request) or usual, *(c for c in caps if c is not None)])

    def on_routed(self, request: api.Request, response: api.Response) -> None:
        load = self._output.get(request)
        if load is None:
            return
        charges = _Charges([], [])
        self._charges.set(request, charges)
        for profile, (first, *_) in request.picks.items():
            held = self.params.add_estimated_output_tokens and profile != "prefill"
            cost = load.cost(first)
            if self.params.add_estimated_output_tokens and "prefill" in request.picks:
                # One stage reads the prompt, and the other writes the answer.
                output = self._expected_output(request, self._size(request))
                cost = output if held else cost - output
            (charges.until_done if held else charges.until_first_token).append((first, cost))
            self._add(first, cost)

    def on_response(self, request: api.Request, response: api.Response) -> None:
        charges = self._charges.get(request)
        if charges and response.streaming and not response.observed:
            backlog = self._load.get(response.endpoint, 0) / PREFILL_TOKENS_PER_SECOND
            charges.guess = asyncio.get_running_loop().call_later(
                backlog, self._release, charges.until_first_token
            )

    def on_first_token(self, request: api.Request, response: api.Response) -> None:
        if charges := self._charges.get(request):
            self._release(charges.until_first_token)

    def on_done(self, request: api.Request, response: api.Response) -> None:
        if charges := self._charges.pop(request):
            self._release(charges.until_first_token)
            self._release(charges.until_done)
            if charges.guess:
                charges.guess.cancel()

    def on_endpoint_added(self, endpoint: api.Endpoint) -> None:
        self._load.setdefault(endpoint, 0)
        self._add(endpoint, 0)

    def on_endpoint_removed(self, endpoint: api.Endpoint) -> None:
        self._load.pop(endpoint, None)
        self._peers.pop(endpoint, None)
        self._gauge.forget(endpoint.name, endpoint.namespace, self.name)

    def share_load(self) -> Mapping[api.Endpoint, Sequence[int]]:
        shared = self._load if self.params.sync_cross_replica_state else ()
        return {endpoint: [self._own(endpoint)] for endpoint in shared}

    def on_peer_load(self, load: Mapping[api.Endpoint, Sequence[int]]) -> None:
        for endpoint in self._load:
            [tokens] = load.get(endpoint, [0]) if self.params.sync_cross_replica_state else [0]
            self._load[endpoint] = self._own(endpoint) + tokens
            self._peers[endpoint] = tokens

    def _own(self, endpoint: api.Endpoint) -> int:
        return self._load[endpoint] - self._peers.get(endpoint, 0)

    def _release(self, charges: list[tuple[api.Endpoint, int]]) -> None:
        while charges:
            endpoint, cost = charges.pop()
            self._add(endpoint, -cost)

    def _add(self, endpoint: api.Endpoint, tokens: int) -> None:
        if endpoint in self._load:
            self._load[endpoint] += tokens
            series = self._gauge.labels(endpoint.name, endpoint.namespace, self.name)
            series.set(self._own(endpoint))
