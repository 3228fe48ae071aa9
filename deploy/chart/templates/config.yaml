apiVersion: v1
kind: ConfigMap
{{ include "epp.metadata" (list . "") }}
data: {{- dict "config.yaml" (include "epp.config" .) | toYaml | nindent 2 }}
