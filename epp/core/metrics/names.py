"""Bounds the series that are labelled with names that clients chose: models and fairness ids.

Such a series is known by its labels' names, so this covers a plugin's metrics as well as ours.
"""

import weakref
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from epp.api import Metric, Request
from epp.api.instruments import Series, clean_label

Labels = tuple[str, str, str, str]
"""A request's model, target model, fairness id and priority, as the request metrics show them."""
Values = tuple[str, ...]
Names = tuple[frozenset[str], str]
"""The models and the fairness id in a series' labels. Either may be empty."""

# Each combination of `Labels` costs some 300 lines of the page.
# Past the first limit new fairness ids become "other"; past the second, new models do too.
MAX_FLOWS = 200
MAX_COMBINATIONS = 400
MAX_REFUSED = 32  # names that stay on the page, to show what is refused, but take no slot
IDLE_SECONDS = 3600.0
OTHER = "other"
DEFAULT_FLOW = "default-flow"
UNNAMED: Labels = "", "", DEFAULT_FLOW, "0"
"""The labels of a request that names no model, flow or objective."""
_MODEL_LABELS = ("model_name", "target_model_name", "target_model")
_FLOW_LABELS = ("fairness_id",)
_NOT_A_CLIENTS = frozenset({"", OTHER, DEFAULT_FLOW})
_NO_NAMES: Names = frozenset(), ""
_PRUNE_EVERY = 10_000  # new series


@dataclass(slots=True)
class _Use:
    """All that exists because of one `Names`."""

    series: set[tuple[Metric, Values]] = field(default_factory=set)
    slots: set[Labels] = field(default_factory=set)
    requests: int = 0
    accepted: bool = False
    """Whether any request with these names has ended without being refused."""


@dataclass(slots=True)
class Claim:
    """One request's hold on its names. None of their series goes while it lasts."""

    labels: Labels
    names: list[Names]


class ClientNames:
    """Gives requests their labels, and removes the series of refused and of idle names.

    `claim` a request's names before counting it, and `release` them after its last count.
    """

    def __init__(self, now: Callable[[], float]) -> None:
        self.expired: defaultdict[Metric, dict[Values, Series]] = defaultdict(dict)
        """What expired fairness ids had counted, for sums by model, which must never fall."""
        self.max_fairness_ids: int | None = None
        """The operator's limit on the fairness ids that are shown at a time."""
        self._now = now
        self._uses: defaultdict[Names, _Use] = defaultdict(_Use)
        self._slots: set[Labels] = set()
        self._slots_by_flow: Counter[str] = Counter()
        self._refused: set[Names] = set()
        self._idle_since: OrderedDict[Names, float] = OrderedDict()
        self._new_series = 0

    def watch(self, metric: Metric) -> None:
        if any(label in _MODEL_LABELS + _FLOW_LABELS for label in metric.label_names):
            metric._on_new_series = partial(self._track, metric)

    def claim(self, request: Request) -> Claim:
        self.expire()
        model, target = clean_label(request.model), clean_label(request.target_model)
        flow = clean_label(request.fairness_id)
        # Every way in which a series may name this request. Those with the fairness id go first.
        choices = (model, target), (model,), (target,), ()
        every = dict.fromkeys(_names(models, each) for each in (flow, "") for models in choices)
        every.pop(_NO_NAMES)
        for names in every:
            self._uses[names].requests += 1
            self._idle_since.pop(names, None)
        return Claim(self._slot(model, target, flow, str(request.priority)), list(every))

    def release(self, claim: Claim, accepted: bool) -> None:
        for names in claim.names:
            self._uses[names].requests -= 1
            self._uses[names].accepted |= accepted
        if accepted:
            self._refused.difference_update(claim.names)
        else:
            refused = self._refused.union(n for n in claim.names if not self._uses[n].accepted)
            if len(refused) <= MAX_REFUSED:
                self._refused = refused
        for names in claim.names:
            use = self._uses[names]
            if use.requests:
                continue
            if not use.accepted:
                self._free_slots(use)
            if (use.accepted or names in self._refused) and (use.series or use.slots):
                self._idle_since[names] = self._now()
            else:
                self._remove(names, expired=False)

    def expire(self) -> None:
        oldest = self._now() - IDLE_SECONDS
        while self._idle_since and next(iter(self._idle_since.values())) < oldest:
            self._remove(self._idle_since.popitem(last=False)[0], expired=True)
        if self._new_series > _PRUNE_EVERY:
            self._prune()

    def _slot(self, model: str, target: str, flow: str, priority: str) -> Labels:
        flow = flow if self._may_show(flow) else OTHER
        for shown, limit in ((flow, MAX_FLOWS), (OTHER, MAX_COMBINATIONS)):
            labels = model, target, shown, priority
            if labels in self._slots:
                return labels
            if len(self._slots) < limit:
                self._slots.add(labels)
                self._slots_by_flow[shown] += 1
                self._uses[_names((model, target), shown)].slots.add(labels)
                return labels
        return OTHER, OTHER, OTHER, priority

    def _may_show(self, flow: str) -> bool:
        shown, limit = self._slots_by_flow, self.max_fairness_ids
        return limit is None or flow in shown or len(shown) - (OTHER in shown) < limit

    def _free_slots(self, use: _Use) -> None:
        if use.slots:
            self._slots_by_flow -= Counter(labels[2] for labels in use.slots)
        self._slots -= use.slots
        use.slots.clear()

    def _track(self, metric: Metric, values: Values) -> None:
        labels = dict(zip(metric.label_names, values, strict=True))
        models = (labels.get(name, "") for name in _MODEL_LABELS)
        if (names := _names(models, labels.get(_FLOW_LABELS[0], ""))) != _NO_NAMES:
            self._uses[names].series.add((metric, values))
            self._new_series += 1

    def _remove(self, names: Names, expired: bool) -> None:
        """Take their series off the page. A refused name's counts move to `other`.

        An expired name's do not, since Prometheus would take its whole past for a sudden burst.
        """
        use, (models, flow) = self._uses.pop(names), names
        self._free_slots(use)
        self._refused.discard(names)
        for metric, values in use.series:
            self.expired[metric].pop(values, None)
            counted = _take_out(metric, values)
            if counted is None or metric.kind == "gauge":
                continue
            # The fairness id goes first. If the model must go too, its turn comes next.
            vaguer = _as_other(metric, values, _FLOW_LABELS if flow else _MODEL_LABELS)
            if not expired:
                merge(metric.labels(*vaguer), counted)
            elif flow and (models, "") in self._uses:
                merge(self.expired[metric].setdefault(vaguer, Series(metric.buckets)), counted)
                self._track(metric, vaguer)

    def _prune(self) -> None:
        """Forget the series that their owners dropped, such as a departed endpoint's."""
        self._new_series = 0
        for names, use in list(self._uses.items()):
            use.series = {(m, v) for m, v in use.series if v in m.series or v in self.expired[m]}
            if not (use.series or use.slots or use.requests):
                self._idle_since.pop(names, None)
                self._remove(names, expired=True)


def merge(total: Series, part: Series) -> None:
    total.value += part.value
    total.counts = [a + b for a, b in zip(total.counts, part.counts, strict=True)]


def copy_of(series: Series) -> Series:
    copy = Series(series.bounds)
    copy.value, copy.counts = series.value, series.counts.copy()
    return copy


def _names(models: Iterable[str], flow: str) -> Names:
    return frozenset(models) - _NOT_A_CLIENTS, "" if flow in _NOT_A_CLIENTS else flow


def _as_other(metric: Metric, values: Values, labels: tuple[str, ...]) -> Values:
    return tuple(
        OTHER if label in labels and value not in _NOT_A_CLIENTS else value
        for label, value in zip(metric.label_names, values, strict=True)
    )


def _take_out(metric: Metric, values: Values) -> Series | None:
    """Remove a series, and give what it had counted."""
    if values not in metric.series:
        return None
    counted = copy_of(metric.series[values])
    # A plugin may keep what `labels` gave it and count on that for ever. Such a series stays.
    if kept := weakref.ref(metric.series.pop(values))():
        metric.series[values] = kept
        return None
    return counted
