"""A metrics page with the size and shape of vLLM 0.35's: 78 KB, gauges early, cache info late."""

LABELS = 'engine="0",model_name="some-organisation/some-model-8B-Instruct"'
CACHE_BLOCKS = 28_160  # of 16 tokens: an 8B model on an H100


def _family(name, kind, lines):
    return f"# HELP {name} A metric of the engine.\n# TYPE {name} {kind}\n{''.join(lines)}"


def _counters(first, count):
    names = (f"vllm:counter_{n}_total" for n in range(first, first + count))
    return "".join(_family(name, "counter", [f"{name}{{{LABELS}}} 12345.0\n"]) for name in names)


def _histograms(first, count):
    names = (f"vllm:request_timing_{n}_seconds" for n in range(first, first + count))
    return "".join(
        _family(
            name, "histogram", (f'{name}_bucket{{{LABELS},le="{n}.5"}} 77.0\n' for n in range(20))
        )
        for name in names
    )


_SETTINGS = ",".join(f'setting_number_{n}="None"' for n in range(38))
_CACHE = (
    f'vllm:cache_config_info{{block_size="16",{_SETTINGS},num_gpu_blocks="{CACHE_BLOCKS}"}} 1.0\n'
)
_HEAD = _counters(0, 20).encode()
_TAIL = (
    _counters(20, 40)
    + _histograms(0, 18)
    + _family("vllm:cache_config_info", "gauge", [_CACHE])
    + _histograms(18, 9)
).encode()


def page(running):
    gauges = {"num_requests_running": running, "num_requests_waiting": 0}
    gauges["kv_cache_usage_perc"] = min(1, running / 37)
    families = (
        _family(f"vllm:{name}", "gauge", [f"vllm:{name}{{{LABELS}}} {float(value)}\n"])
        for name, value in gauges.items()
    )
    return _HEAD + "".join(families).encode() + _TAIL
