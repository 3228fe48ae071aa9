{{- if eq (empty .Values.pool.selector) (empty .Values.pool.existing) }}
{{- fail "set one of pool.selector (the labels of the model servers' pods) and pool.existing" }}
{{- end }}
{{- $sidecar := eq .Values.mode "sidecar" }}
{{- if and $sidecar .Values.gateway.tlsSecret }}
{{- fail "gateway.tlsSecret needs mode=gateway: in sidecar mode ext_proc stays on loopback" }}
{{- end }}
{{- if and .Values.sharedState.caSecret (not (include "epp.shares" .)) }}
{{- fail "sharedState.caSecret needs sharedState.url or sharedState.urlSecret" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
{{ include "epp.metadata" (list . "") }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    {{- if include "epp.elects" . }}
    # A new pod is not ready until the old leader has gone, so waiting for one would never end.
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 100%}
    {{- else }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels: {{- include "epp.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "epp.labels" . | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: picker
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ include "epp.name" . }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds }}
      securityContext: {{ toJson .Values.podSecurityContext }}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- if $sidecar }}
      initContainers:
        {{- include "epp.bootstrap" . | nindent 8 }}
        {{- include "epp.picker" . | nindent 8 }}
      containers:
        {{- include "epp.envoy" . | nindent 8 }}
      {{- else }}
      containers:
        {{- include "epp.picker" . | nindent 8 }}
      {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "epp.name" . }}}
        {{- if $sidecar }}
        - name: envoy
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
        {{- end }}
        {{- with .Values.sharedState.caSecret }}
        - name: store
          secret: {secretName: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}
        {{- end }}
        {{- with .Values.gateway.tlsSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
{{- /* A budget counts standbys as already down, and would never let the leader's node drain. */}}
{{- if and (gt (int .Values.replicas) 1) (not (include "epp.elects" .)) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "epp.metadata" (list . "") }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "epp.selector" . | nindent 6 }}
{{- end }}
