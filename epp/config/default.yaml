# The policy that is used when there is no config.
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
  - type: predicted-latency-producer
    parameters: {streamingMode: true}
  - type: least-delay-scorer
