import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pydantic import PositiveFloat

from epp import api

from .forecast import FORECAST, Forecast, slo
from .metrics import LatencyMetrics
from .model import LatencyModel, Server


class LatencyParams(api.Params):
    """The parameters of predicted-latency-producer."""

    streaming_mode: bool = False
    """Predict the first token and the gap between tokens. If off, the whole request's latency."""
    slo_buffer_factor: PositiveFloat = 1
    """What the SLO headers are multiplied by."""
    endpoint_role_label: str = ""
    """A label whose value `prefill` marks endpoints that do not decode."""
    predict_in_produce: bool = True
    """If off, the model only learns, and the SLO plugins go without predictions."""
    prefix_match_info_producer_name: str = ""
    """The producer of prefix matches. The default is approx-prefix-cache-producer."""


@dataclass(slots=True)
class _Job:
    """A routed request's share of the load, and what was predicted for it."""

    model: LatencyModel
    decoder: Server
    size: int
    prefiller: Server
    work: float
    work_until_first_token: float
    context: int
    first_token_seconds: float
    ttft: float
    tpot: float
    queued: bool = True
    overdue: bool = False
    timer: asyncio.TimerHandle | None = None


class PredictedLatencyProducer(api.Producer):
    """Predict each endpoint's latency from the prefix match and the load, learning as it goes."""

    params: LatencyParams

    def setup(self) -> None:
        host = self.host
        self._tokens = host.reads(api.TOKENS)
        self._match = host.reads(api.PREFIX_MATCH, self.params.prefix_match_info_producer_name)
        self._forecast = host.writes(FORECAST)
        self._prediction = host.writes(api.LATENCY)
        self._job = api.Slot[_Job]()
        self._model = host.keep(LatencyModel)
        self._metrics = LatencyMetrics(self)

    def produce(self, request: api.Request, endpoints: api.Endpoints) -> None:
        tokens, match, params = self._tokens.get(request), self._match.get(request), self.params
        forecast = Forecast(
            self._model,
            self.host.now(),
            max(tokens.count if tokens else 0, match.total if match else 0),
            match.matched if match else {},
            params.streaming_mode,
            params.predict_in_produce,
            params.endpoint_role_label,
            slo(request, "ttft") * params.slo_buffer_factor,
            slo(request, "tpot") * params.slo_buffer_factor,
        )
        self._forecast.set(request, forecast)
        if params.predict_in_produce:
            self._prediction.set(request, api.LatencyPrediction(forecast.ttft))

    def on_routed(self, request: api.Request, response: api.Response) -> None:
        forecast = self._forecast.get(request)
        if forecast is None:
            return
        decoder = response.endpoint
        prefiller = request.picks.get("prefill", [decoder])[0]
        for endpoint in (decoder, prefiller):
            forecast.server(endpoint).runs(endpoint.base_model)
        model, seconds = self._model.of(prefiller), forecast.prefill_seconds(prefiller)
        # Were prompts alone counted, short ones would look free, and crowd onto a few endpoints.
        output = round(model.typical_output)
        job = _Job(
            model,
            forecast.server(decoder),
            forecast.size + output,
            forecast.server(prefiller),
            forecast.work(prefiller),
            seconds / (model.rate * forecast.server(prefiller).pace),
            forecast.server(decoder).context + forecast.size,
            model.first_token.base + seconds,
            forecast.ttft(decoder) + seconds - forecast.prefill_seconds(decoder),
            forecast.tpot(decoder),
        )
        self._job.set(request, job)
        job.prefiller.enqueue(job.work, response.routed_at)
        job.decoder.context += job.size
        model.typical_size += (job.size - model.typical_size) / 20
        job.timer = asyncio.get_running_loop().call_later(
            seconds, self._due, job, request, response
        )

    def _due(self, job: _Job, request: api.Request, response: api.Response) -> None:
        """Its prefill should be over. Believe that, unless a first token is going to tell us."""
        job.overdue = True
        will_tell = response.streaming and response.observed if response.status else request.stream
        if not will_tell:
            self._dequeue(job)

    def on_response(self, request: api.Request, response: api.Response) -> None:
        job = self._job.get(request)
        if job and job.overdue:
            self._due(job, request, response)

    def on_first_token(self, request: api.Request, response: api.Response) -> None:
        job = self._job.get(request)
        if job is None:
            return
        self._dequeue(job)
        if response.streaming and _went_well(response):
            seconds = self.host.now() - response.routed_at
            job.model.learn_first_token(job.prefiller, job.work_until_first_token, seconds)
            job.first_token_seconds = seconds
            if response.endpoint in self._model.servers:  # or its series would come back for good
                self._metrics.pace(response.endpoint, job.decoder.pace)
            if self.params.streaming_mode:
                self._metrics.outcome(request, "ttft", job.ttft, seconds)

    def on_done(self, request: api.Request, response: api.Response) -> None:
        job = self._job.pop(request)
        if job is None:
            return
        self._dequeue(job)
        job.decoder.context -= job.size
        if not _went_well(response) or (response.observed and not response.complete):
            return
        seconds = self.host.now() - response.routed_at
        decoding = max(0.0, seconds - job.first_token_seconds)
        job.model.decode.learn(job.context, decoding / job.decoder.pace)
        if not self.params.streaming_mode:
            self._metrics.outcome(request, "ttft", job.ttft, seconds)
        output = response.usage.output_tokens or (response.chunks if response.streaming else 0)
        if output > 0:
            job.model.learn_output(output)
        later_tokens = output - 1
        if response.streaming and later_tokens > 0:
            job.model.token_gap.learn(job.context, decoding / later_tokens / job.decoder.pace)
            if self.params.streaming_mode:
                self._metrics.outcome(request, "tpot", job.tpot, decoding / later_tokens)

    def _dequeue(self, job: _Job) -> None:
        if job.queued:
            job.queued = False
            job.prefiller.dequeue(job.work, self.host.now())
        if job.timer:
            job.timer.cancel()

    def share_load(self) -> Mapping[api.Endpoint, Sequence[int]]:
        return {endpoint: server.own_load() for endpoint, server in self._model.servers.items()}

    def on_peer_load(self, load: Mapping[api.Endpoint, Sequence[int]]) -> None:
        now = self.host.now()
        for endpoint, server in self._model.servers.items():
            waiting, backlog, context = load.get(endpoint, (0, 0, 0))
            server.set_peer_load(waiting, backlog, context, now)

    def on_endpoint_added(self, endpoint: api.Endpoint) -> None:
        self._model.servers.setdefault(endpoint, Server())

    def on_endpoint_removed(self, endpoint: api.Endpoint) -> None:
        self._model.servers.pop(endpoint, None)
        self._metrics.forget(endpoint)


def _went_well(response: api.Response) -> bool:
    """A quick error, or an answer from another host, says nothing of this endpoint's speed."""
    return response.status == 200 and not response.failed_over
