# The chart replaces $release with the labels of its own pickers.
groups:
  - name: epp
    rules:
      - alert: EppDown
        expr: absent(up{$release} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No picker can be scraped. Requests may be failing, or going round robin.
      - alert: EppNoEndpoints
        expr: max by (namespace, job) (llm_d_epp_ready_endpoints{$release}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No model server has fresh metrics. Check the pods, the selector and the ports.
      - alert: EppRequestsFailing
        # A refused request is not counted as routed, so compare with every stream that ended.
        expr: >-
          sum by (namespace, job) (rate(llm_d_epp_request_error_total{$release,error_code!="BadRequest"}[5m]))
          / sum by (namespace, job) (rate(llm_d_epp_extproc_streams_total{$release}[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are refused or fail."
      - alert: EppEnginesQueueing
        expr: max by (namespace, job) (llm_d_epp_average_queue_size{$release}) > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanize }} requests wait in the average model server."
      - alert: EppKvCacheFull
        expr: max by (namespace, job) (llm_d_epp_average_kv_cache_utilization{$release}) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The pool's KV cache is over 90% full, so engines may preempt requests.
      - alert: EppCachesThrashing
        expr: >-
          sum by (namespace, job) (rate(llm_d_epp_returning_turns_total{$release,prefix="evicted"}[5m]))
          / sum by (namespace, job) (rate(llm_d_epp_returning_turns_total{$release}[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of returning sessions' turns find their prefix evicted. Turn on --hold-sessions, or add model server replicas."
      - alert: EppPluginFailing
        expr: sum by (namespace, job, plugin_name) (rate(llm_d_epp_plugin_errors_total{$release}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The plugin {{ $labels.plugin_name }} keeps failing. The picker's log says why."
      - alert: EppCpuSaturated
        expr: avg_over_time(llm_d_epp_event_loop_busy_ratio{$release}[5m]) > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A picker is near the one core that it can use. Add serving replicas.
      - alert: EppOverloaded
        expr: sum by (namespace, job) (rate(llm_d_epp_overload_rejections_total{$release}[2m])) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A picker refuses requests for lack of CPU. Add serving replicas, or raise its CPU limit.
