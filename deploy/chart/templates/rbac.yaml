{{- $name := include "epp.name" . }}
{{- $account := include "epp.account" . }}
{{- if not (.Values.serviceAccount).existing }}
apiVersion: v1
kind: ServiceAccount
{{ include "epp.metadata" (list . "") }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "epp.metadata" (list . "") }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  {{- if include "epp.pool" . }}
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    verbs: [list, watch]
  - apiGroups: [llm-d.ai, inference.networking.x-k8s.io]
    resources: [inferenceobjectives, inferencemodelrewrites]
    verbs: [list, watch]
  {{- end }}
  {{- if include "epp.elects" . }}
  {{- $lease := printf "epp-%s-%s.llm-d.ai" .Release.Namespace (include "epp.pool" .) }}
  {{- range regexFindAll "--ha-lease-name[= ][^ ]+" (join " " .Values.picker.extraArgs) -1 }}
  {{- $lease = regexReplaceAll "^.*[= ]" . "" }}
  {{- end }}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ quote $lease }}]
    verbs: [get, update]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "epp.metadata" (list . "") }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $account }}, namespace: {{ .Release.Namespace | quote }}}
{{- if .Values.metrics.auth }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "epp.clusterName" . }}
  labels: {{- include "epp.labels" . | nindent 4 }}
rules:
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
---
{{ include "epp.clusterBinding" (list . "" $account) }}
{{- end }}
