from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from epp.api import ConfigError, Reading
from tests.support.internals import Family
from tests.support.plugins import endpoint, make

CAPTURES = Path(__file__).parents[3] / "shared/captures"
WAITING, RUNNING = "vllm:num_requests_waiting", "vllm:num_requests_running"
KV = "vllm:kv_cache_usage_perc"
FILLER = [f'filler{{n="{n}"}} 1' for n in range(400)]


def page(*lines):
    return "\n".join([*lines, ""]).encode()


def read(*lines, labels=None, **params):
    pod = endpoint("a")
    pod.labels = labels or {}
    return make("core-metrics-extractor", **params).extract(pod, page(*lines))


def test_engines_of_one_endpoint_are_combined_in_any_order():
    lines = [f'{WAITING}{{engine="0"}} 0', f'{WAITING}{{engine="1"}} 50', f"{RUNNING} 1"]
    lines += [f'{KV}{{engine="0"}} 0.25', f'{KV}{{engine="1"}} 0.75', f"{WAITING}_by_reason 9"]
    assert read(*lines) == read(*reversed(lines)) == Reading(50, 1, 0.5)


def test_the_block_total_that_vllm_repeats_for_each_engine_counts_once():
    info = 'vllm:cache_config_info{block_size="16",engine="%d",num_gpu_blocks="4000"} 1'
    assert read(f"{RUNNING} 1", *(info % n for n in range(4))).block_count == 4000


@pytest.mark.parametrize("value", ["NaN", "-1", "+Inf", "many", ""])
def test_an_unusable_value_is_missing(value):
    found = read(f'{WAITING}{{e="0"}} {value}', f'{WAITING}{{e="1"}} 1', f"{RUNNING} 2")
    assert found == Reading(running=2, missing=(WAITING, KV))


def test_only_the_newest_lora_series_counts():
    def series(running, when):
        labels = f'max_lora="2",running_lora_adapters="{running}",waiting_lora_adapters=""'
        return f"vllm:lora_requests_info{{{labels}}} {when}"

    found = read(series("old", 1), series("a, b", 3), series("", 2))
    assert (found.running_adapters, found.waiting_adapters) == ({"a", "b"}, set())
    assert found.max_adapters == 2
    assert not read(series("old", 1), series("", 3), series("a", 2)).running_adapters


@pytest.mark.parametrize("prefix", ["sglang:", "sglang_"])
def test_sglang_counts_each_data_parallel_rank_once(prefix):
    lines = [
        f'num_queue_reqs{{dp_rank="{dp}",tp_rank="{tp}",priority="{priority}"}} 3'
        for dp in (0, 1)
        for tp in (0, 1)
        for priority in ("", "1")
    ]
    lines += ["num_running_reqs 1", "token_usage 0.5", "page_size 64", "num_pages 100"]
    assert read(*(prefix + line for line in lines)) == Reading(6, 1, 0.5, 64, 100)


@pytest.mark.parametrize(
    ("engine", "lines", "expected"),
    [
        (
            "llamacpp",
            ["llamacpp:requests_deferred 1", "llamacpp:requests_processing 2"],
            Reading(1, 2),
        ),
        (
            "trtllm-serve",
            [f"trtllm_num_requests_{state} 2" for state in ("waiting", "running")]
            + ["trtllm_kv_cache_utilization 0.5", "trtllm_kv_cache_max_blocks 9"],
            Reading(2, 2, 0.5, None, 9),
        ),
        (
            "triton-tensorrt-llm",
            [
                "nv_inference_pending_request_count 7",
                'nv_trt_llm_request_metrics{request_type="waiting"} 1',
                'nv_trt_llm_request_metrics{request_type="scheduled"} 2',
                'nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="fraction"} 0.5',
                'nv_trt_llm_kv_cache_block_metrics{kv_cache_block_type="tokens_per"} 32',
            ],
            Reading(1, 2, 0.5, 32),
        ),
        (
            "atom",
            [
                "atom:requests_waiting 1",
                "atom:requests_running 2",
                "atom:kv_cache_usage_ratio 0.5",
                'atom:cache_config_info{block_size="16",num_gpu_blocks="100"} 1',
            ],
            Reading(1, 2, 0.5, 16, 100),
        ),
        ("tgi", ["tgi_queue_size 1", "tgi_batch_current_size 2"], Reading(1, 2)),
        (
            "nim",
            [f'num_requests_{state}{{model_name="m"}} 2' for state in ("waiting", "running")]
            + ['gpu_cache_usage_perc{model_name="m"} 0.5'],
            Reading(2, 2, 0.5),
        ),
        ("triton", ["nv_inference_pending_request_count 7"], Reading(7)),
    ],
)
def test_an_engine_is_known_by_its_label_or_its_page(engine, lines, expected):
    assert read(*lines) == expected
    for key in "llm-d.ai/engine-type", "inference.networking.k8s.io/engine-type":
        assert read(*lines, f"{WAITING} 9", labels={key: engine}) == expected
        assert read(*lines, labels={key: "vllm"}) == Reading(missing=(WAITING, RUNNING, KV))


@pytest.mark.parametrize("prefix", ["sglang:", "sglang_"])
@pytest.mark.parametrize("queue", ["decode_prealloc", "prefill_bootstrap", "prefill_prealloc"])
def test_requests_in_sglangs_stage_queues_are_waiting(prefix, queue):
    lines = "num_queue_reqs 1", "num_running_reqs 2", "token_usage 0", f"num_{queue}_queue_reqs 40"
    assert read(*(prefix + line for line in lines)) == Reading(41, 2, 0)


def test_custom_metrics_come_and_go():
    custom = [{"attributeKey": "heat", "metricSpec": 'temp{zone=a, unit="C"}'}]
    engines = [{"name": "vllm", "queuedRequestsSpec": "q", "customMetrics": custom}]
    extractor, pod = make("core-metrics-extractor", engineConfigs=engines), endpoint("a")
    lines = "q 1", 'temp{zone="a",unit="C"} -4', 'temp{zone="b",unit="C"} 9', f"{RUNNING} 5"
    assert extractor.extract(pod, page(*lines)) == Reading(waiting=1)
    assert pod.attributes == {"heat": -4, f"{extractor.name}/heat": -4}
    assert extractor.extract(pod, page("q 1")).missing == (custom[0]["metricSpec"],)
    assert pod.attributes == {}


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"defaultEngine": "nope"}, "defaultEngine nope is unknown"),
        ({"engineConfigs": [{"name": "default"}]}, "reserved"),
        ({"engineConfigs": [{"name": "a"}, {"name": "a"}]}, "twice"),
        ({"engineConfigs": [{"name": "a", "kvUsageSpec": "m{a=~b}"}]}, "name{label=value"),
    ],
)
def test_bad_parameters(params, message):
    with pytest.raises(ConfigError, match=message):
        make("core-metrics-extractor", **params)


def test_a_metric_that_appears_on_a_big_page_is_noticed(monkeypatch):
    extractor, pod = make("core-metrics-extractor"), endpoint("a")
    assert extractor.extract(pod, page(*FILLER, f"{RUNNING} 1")).waiting is None
    later = extractor.host.now() + 5
    monkeypatch.setattr(extractor.host, "now", lambda: later)
    assert extractor.extract(pod, page(f"{WAITING} 3", *FILLER, f"{RUNNING} 1")).waiting == 3


@pytest.mark.skipif(not CAPTURES.exists(), reason="no captures")
def test_real_pages():
    extractor, pod = make("core-metrics-extractor"), endpoint("a")
    fresh, load, idle, llama = (
        extractor.extract(pod, (CAPTURES / f"{name}.prom").read_bytes())
        for name in (
            "vllm/metrics-fresh",
            "vllm/metrics-load",
            "vllm/metrics-idle",
            "llamacpp/metrics-load",
        )
    )
    assert (fresh.waiting, fresh.block_size, fresh.missing) == (0, 32, ())
    assert (load.waiting, load.running, round(load.kv_usage, 3)) == (4, 4, 0.037)
    assert (load.running_adapters, idle.running_adapters) == ({"sql", "chat"}, set())
    assert llama == Reading(3, 2)
    awake = (CAPTURES / "vllm/metrics-idle.prom").read_bytes()
    assert not extractor.extract(pod, awake).asleep
    assert extractor.extract(pod, awake.replace(b'"awake"} 1.0', b'"awake"} 0.0')).asleep


@st.composite
def pages(draw):
    lines = ["# HELP m m 5"] * draw(st.integers(0, 40))
    for name in draw(st.permutations(["m", "m_more", "am"])):
        for _ in range(draw(st.integers(1, 5))):
            labels = draw(st.dictionaries(st.sampled_from("abc"), st.text('m n{},="\\\né#')))
            escaped = {
                key: value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
                for key, value in labels.items()
            }
            written = ",".join(f'{key}="{value}"' for key, value in escaped.items())
            value, stamp = draw(st.floats(allow_nan=False)), draw(st.sampled_from(["", " 170"]))
            lines.append(f"{name}{written and '{' + written + '}'} {value}{stamp}")
    ending = draw(st.sampled_from(["\n", "\r\n"]))
    return ending.join(lines) + draw(st.sampled_from([ending, ""]))


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(pages(), min_size=1, max_size=4))
def test_pages_read_as_prometheus_reads_them(texts):
    family = Family("m")
    for index, text in enumerate(texts):
        family.update(text.encode(), thorough=index == 0)
        samples = [s for f in text_string_to_metric_families(text) for s in f.samples]
        assert family.samples == [(s.labels, s.value) for s in samples if s.name == "m"]
