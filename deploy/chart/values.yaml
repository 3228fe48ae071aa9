# sidecar: Envoy and the picker in one pod. gateway: the picker alone, behind a Gateway.
mode: sidecar
replicas: 1

# A Valkey or Redis through which replicas share load and prefix hashes. With one, all serve.
sharedState:
  # redis://host:port or rediss://host:port, without a password.
  url: ""
  # In its place, a Secret whose key `url` holds the URL, which may have a password.
  urlSecret: ""
  # A Secret whose key `ca.crt` holds an authority to trust for rediss://.
  caSecret: ""

image:
  # Required: where you pushed the image that the Dockerfile builds.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The model servers, which must be in the release's namespace.
pool:
  # Their pods' labels. Required, unless `existing` is set.
  selector: {}
  ports: [8000]
  # The name of an InferencePool of your own, in place of the selector and ports.
  existing: ""

# An EndpointPickerConfig, as text or as a mapping. Empty means the default policy.
config:
maxBodySize: 64Mi
# The most that a pod may take to stop, and so about the longest response to survive an update.
terminationGracePeriodSeconds: 130

picker:
  extraArgs: []
  env: []
  resources:  # see docs/performance.md, "Sizing"
    requests: {cpu: 500m, memory: 256Mi}

# Sidecar mode only.
envoy:
  image: envoyproxy/envoy:v1.40.2
  workers: 2
  # "::" on an IPv6 cluster.
  listenAddress: 0.0.0.0
  fullDuplex: false
  # How long a stopping pod goes on taking connections, while the cluster learns that it has left.
  drainDelaySeconds: 5
  service:
    type: ClusterIP
    port: 80
    annotations: {}
  resources:
    requests: {cpu: 250m, memory: 128Mi}

# Gateway mode only.
gateway:
  # What the gateway does while no picker answers: FailOpen or FailClose.
  failureMode: FailOpen
  # With several replicas, only the leader serves. Without it, or with sharedState, all do.
  leaderElection: true
  # A kubernetes.io/tls Secret for the ext_proc port. The default is a self-signed certificate.
  tlsSecret: ""

metrics:
  # Ask scrapers for a token. This needs a ClusterRole.
  auth: true
  # These two need the Prometheus Operator. `labels` are those by which it selects them.
  serviceMonitor:
    enabled: false
    interval: 15s
    labels: {}
  alerts:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
