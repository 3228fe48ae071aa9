from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from epp import api

Stages = Annotated[list[Literal["prefill", "decode"]], Field(min_length=1)]


class MaxSaturationParams(api.Params):
    """The parameters of max-saturation-detector."""

    detectors: list[str] = Field(min_length=1)
    """The names of other saturation detectors."""
    stages: dict[str, Stages] = Field(default={})
    """For any of them, the only stages that it judges."""


class MaxSaturationDetector(api.SaturationDetector):
    """Judge saturation by whichever of several detectors reads highest."""

    params: MaxSaturationParams

    def setup(self) -> None:
        names = self.params.detectors
        if len(set(names)) < len(names):
            raise ValueError("detectors lists a name twice; remove one")
        if unknown := self.params.stages.keys() - set(names):
            raise ValueError(f"stages names {min(unknown)}; list it in detectors too")
        self._detectors = [self.host.plugin(name, api.SaturationDetector) for name in names]
        self.lag = max(detector.lag for detector in self._detectors)
        text = "What each detector of a max-saturation-detector reads. 1 is full."
        name = "llm_d_epp_flow_control_detector_saturation"
        self._gauge = self.host.metric(api.Metric("gauge", name, text, ("detector", "stage")))

    def saturation(self, endpoints: api.Endpoints, released: Sequence[api.Request]) -> float:
        stages = set(endpoints[0]._stages).intersection(*{e._stages for e in endpoints})
        highest = 0.0
        for detector in self._detectors:
            judged = stages.intersection(self.params.stages.get(detector.name, stages))
            if stages and not judged:
                continue
            # One with no lag already sees the released requests, and would count them twice.
            value = detector.saturation(endpoints, released if detector.lag else ())
            highest = max(highest, value)
            for stage in judged:
                self._gauge.labels(detector.name, stage).set(value)
        return highest
