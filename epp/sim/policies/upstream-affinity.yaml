# Stay with a warm endpoint unless it is far behind; then the fewest prefill tokens.
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
  - type: prefix-cache-affinity-filter
  - type: token-load-scorer
