"""Fixed preferences among the values of an endpoint's attribute, such as its GPU model."""

from collections.abc import Callable

from pydantic import Field, PositiveFloat

from epp.api import Endpoint, Endpoints, Extractor, Notices, Params, Plugin, Request, Scorer

from .declared import find_plugin


class LabelAttribute(Params):
    """One label, and the name under which it is offered."""

    label: str = Field(min_length=1)
    """The endpoint's label."""
    attribute_key: str = Field(min_length=1)
    """The key by which a scorer asks for it."""


class LabelProducerParams(Params):
    """The parameters of label-producer."""

    labels: list[LabelAttribute] = Field(min_length=1)
    """The labels to offer."""


class LabelProducer(Plugin):
    """Offer endpoints' labels as attributes to endpoint-attribute-weight-scorer."""

    params: LabelProducerParams

    def setup(self) -> None:
        self.labels: dict[str, str] = {}
        """By attribute key. Readers look the label up each time, so they follow its changes."""
        for each in self.params.labels:
            if each.attribute_key in self.labels:
                raise ValueError(
                    f"labels has the attributeKey {each.attribute_key} twice; keep one"
                )
            self.labels[each.attribute_key] = each.label
        self._notices = Notices(self.host.log, self.host.now)

    def on_endpoint_added(self, endpoint: Endpoint) -> None:
        for label in self.labels.values():
            if label not in endpoint.labels:
                text = f"{endpoint.name} has no label {label}; a node's labels are not its pods'"
                self._notices.say(label, text, cause="missing")


class WeightParams(Params):
    """The parameters of endpoint-attribute-weight-scorer."""

    attribute_key: str = Field(min_length=1)
    """The attribute's key."""
    producer: str
    """The label-producer or extractor that gives it. Empty is any extractor."""
    weights: dict[str, PositiveFloat] = Field(min_length=1)
    """A weight for each value. A value that is missing or not listed gets the smallest."""


class AttributeWeightScorer(Scorer):
    """Prefer endpoints by a weight for each value of an attribute, such as the GPU model."""

    params: WeightParams

    def setup(self) -> None:
        largest = max(self.params.weights.values())
        self._scores = {value: weight / largest for value, weight in self.params.weights.items()}
        self._lowest = min(self._scores.values())
        self._value_of = self._reader(self.params.producer, self.params.attribute_key)

    def _reader(self, name: str, key: str) -> Callable[[Endpoint], str]:
        producer = find_plugin(self.host, name, Plugin)
        if isinstance(producer, LabelProducer) and (label := producer.labels.get(key)):
            return lambda endpoint: endpoint.labels.get(label, "")
        if name and not isinstance(producer, Extractor):
            message = "%s has no effect: no label-producer called %s has the attributeKey %s"
            self.host.log.warning(message, self.name, name, key)
        stored = f"{name}/{key}" if name else key
        return lambda endpoint: str(endpoint.attributes.get(stored, ""))

    def score(self, request: Request, endpoints: Endpoints) -> list[float]:
        return [self._scores.get(self._value_of(e), self._lowest) for e in endpoints]
