{{- if and (eq .Values.mode "gateway") (not .Values.pool.existing) }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: {{ include "epp.pool" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "epp.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{ toJson .Values.pool.selector }}
  targetPorts:
    {{- range .Values.pool.ports }}
    - number: {{ . }}
    {{- end }}
  endpointPickerRef:
    name: {{ include "epp.name" . }}
    port: {number: 9002}
    failureMode: {{ .Values.gateway.failureMode }}
{{- end }}
