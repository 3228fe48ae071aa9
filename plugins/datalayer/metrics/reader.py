"""Turns one endpoint's pages into readings, combining the series of its engines."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

from epp.api import Reading

from .engines import AWAKE, STAGE_QUEUES, Engine, Selector, spellings
from .page import Family, Sample

# Series that differ only in these labels are one engine, reported by several of its processes.
_REPLICA_LABELS = frozenset({"tp_rank", "pp_rank", "moe_ep_rank", "pid"})
_MAX_VALUE = 1e15

Fields = dict[str, Any]
Convert = Callable[[list[Sample]], Fields]


class EngineReader:
    """Reads pages as one engine's. Only what has changed since the last page is worked out."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.recognised = False
        """Whether the page has any of the engine's load metrics."""
        self.custom: dict[str, float | None] = {}
        self._reading = Reading()
        self._missing: tuple[str, ...] = ()
        self._families: dict[str, tuple[Family, list[_Watch]]] = {}
        load: list[tuple[str, Convert]] = [
            (engine.queued_requests_spec, partial(_gauge, "waiting", sum)),
            (engine.running_requests_spec, partial(_gauge, "running", sum)),
            (engine.kv_usage_spec, partial(_gauge, "kv_usage", _mean_share)),
        ]
        queue = engine.queued_requests_spec.partition("{")[0].strip()
        self._stage_queues = [
            self._watch(
                engine.queued_requests_spec.replace(queue, name), partial(_gauge, "waiting", sum)
            )
            for name in STAGE_QUEUES.get(queue, ())
        ]
        optional: list[tuple[str, Convert]] = [
            (AWAKE.get(queue, ""), _sleep),
            (engine.lora_spec, _adapters),
            (engine.cache_info_spec, self._cache_info),
            (engine.cache_block_size_spec, partial(_size, "block_size", max)),
            (engine.cache_num_blocks_spec, partial(_size, "block_count", sum)),
        ]
        self._load = [self._watch(spec, convert) for spec, convert in load if spec]
        self._optional = [self._watch(spec, convert) for spec, convert in optional if spec]
        self._custom = {
            metric.attribute_key: self._watch(metric.metric_spec, _custom_value)
            for metric in engine.custom_metrics
            if metric.metric_spec
        }

    def read(self, page: bytes, thorough: bool) -> Reading:
        changed = reshaped = thorough
        for family, watches in self._families.values():
            if family.update(page, thorough):
                changed = True
                for watch in watches:
                    reshaped |= watch.refresh(family.samples)
        if reshaped:
            self.recognised = any(watch.present for watch in self._load)
            expected = *self._load, *self._custom.values()
            self._missing = tuple(watch.spec for watch in expected if not watch.fields)
        if changed:
            fields: Fields = {}
            for watch in self._load + self._optional:
                fields |= watch.fields
            for watch in self._stage_queues if "waiting" in fields else ():
                fields["waiting"] += watch.fields.get("waiting", 0)
            self._reading = Reading(**fields, missing=self._missing)
            for key, watch in self._custom.items():
                self.custom[key] = watch.fields.get("value")
        return self._reading

    def _watch(self, spec: str, convert: Convert) -> "_Watch":
        watch = _Watch(spec, convert)
        name = watch.selector.name
        self._families.setdefault(name, (Family(*spellings(name)), []))[1].append(watch)
        return watch

    def _cache_info(self, samples: list[Sample]) -> Fields:
        size = self.engine.cache_block_size_label_name or "block_size"
        blocks = self.engine.cache_num_blocks_label_name or "num_gpu_blocks"
        sizes = [(labels, _whole(labels.get(size, ""))) for labels, _ in samples]
        counts = [(labels, _whole(labels.get(blocks, ""))) for labels, _ in samples]
        # vLLM adds up its data parallel engines' blocks, and gives that total for each `engine`.
        total = max if "engine" in samples[0][0] else sum
        units = [(labels, _whole(labels.get("prefix_match_unit", ""))) for labels, _ in samples]
        fields = _size("block_size", max, sizes) | _size("block_count", total, counts)
        return fields | _size("match_unit", max, units)


class _Watch:
    """One spec, and the fields of the reading that it last gave."""

    def __init__(self, spec: str, convert: Convert) -> None:
        self.spec = spec
        self.selector = Selector.parse(spec)
        self.present = False
        self.fields: Fields = {}
        self._convert = convert

    def refresh(self, samples: list[Sample]) -> bool:
        """Take the metric's new samples, and say whether it is or was absent or unusable."""
        for key, value in self.selector.labels:
            samples = [sample for sample in samples if sample[0].get(key, "") == value]
        before, self.present = self.fields, bool(samples)
        self.fields = self._convert(samples) if samples else {}
        return not (before and self.fields)


def _per_engine(samples: list[Sample]) -> list[float]:
    """One value for each engine behind the endpoint."""
    if len(samples) == 1:
        return [samples[0][1]]
    # SGLang's series with an empty priority is the total of those that have one.
    totals = [sample for sample in samples if sample[0].get("priority") == ""]
    engines: dict[object, float] = {}
    for labels, value in totals or samples:
        engine = frozenset(item for item in labels.items() if item[0] not in _REPLICA_LABELS)
        engines[engine] = max(value, engines.get(engine, -inf))
    return list(engines.values())


def _gauge(field: str, combine: Callable[[list[float]], float], samples: list[Sample]) -> Fields:
    # One bad series spoils the figure: the rest alone would understate the load.
    for _, value in samples:
        if not 0 <= value < _MAX_VALUE:
            return {}
    return {field: combine(_per_engine(samples))}


def _size(field: str, combine: Callable[[list[float]], float], samples: list[Sample]) -> Fields:
    size = int(_gauge(field, combine, samples).get(field, 0))
    return {field: size} if size else {}


def _custom_value(samples: list[Sample]) -> Fields:
    usable = all(abs(value) < inf for _, value in samples)
    return {"value": _mean(_per_engine(samples))} if usable else {}


def _sleep(samples: list[Sample]) -> Fields:
    return {"asleep": all(awake == 0 for _, awake in samples)}


def _adapters(samples: list[Sample]) -> Fields:
    # Old series never go away. The value is when each was last true.
    labels, newest = samples[0][0], -inf
    for sample in samples:
        if sample[1] > newest:
            labels, newest = sample
    return {
        "running_adapters": _names(labels.get("running_lora_adapters", "")),
        "waiting_adapters": _names(labels.get("waiting_lora_adapters", "")),
        "max_adapters": int(_whole(labels.get("max_lora", ""))),
    }


def _names(listed: str) -> frozenset[str]:
    return frozenset(filter(None, map(str.strip, listed.split(","))))


def _whole(label: str) -> float:
    """A label's number, or 0: vLLM writes None for what it does not know."""
    return float(label) if label.isdecimal() and len(label) < 15 else 0.0


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)


def _mean_share(values: list[float]) -> float:
    return min(1.0, _mean(values))
