# The default policy, with holding. It is what --hold-sessions gives.
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
  - type: session-hold-policy
