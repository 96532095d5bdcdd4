image:
  # Where the image was pushed, without a tag. Required.
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  # sha256:...; pins the image whatever the tag.
  digest: ""
  pullPolicy: IfNotPresent

# For the operator's own image, as [{name: NAME}]. Never a Secret that regcred rotates:
# once its token has run out, the operator could not start to renew it.
imagePullSecrets: []

# One replica leads. All of them serve the webhook.
replicas: 2

resources:
  requests:
    cpu: 10m
    memory: 64Mi
  limits:
    memory: 256Mi

# Default: the chart's own class, regcred, which has the highest priority below the system's.
# Name another class to use that one, and the chart makes none.
priorityClassName: ""
# With a system-*-critical class, add the ResourceQuota without which GKE admits no such
# pod. It limits nothing.
priorityClassQuota: true

flowSchema:
  # Send the Lease's renewals to the API server's leader-election priority level, so that
  # under load they do not queue behind the operator's other writes.
  enabled: false

# Globs of more namespaces to protect, such as [vault, istio-*]. As with those of Kubernetes, OpenShift,
# GKE and AKS, a resource's globs and selectors skip them, and only an exact name reaches them.
protectedNamespaces: []

# Globs of the hosts that the operator may call: GitLab, registries and their token
# services. Empty allows any.
allowedHosts: []
# Allow sending credentials over plain HTTP.
allowHttp: false

# PEM certificates to trust besides the public roots: --set-file caBundle=ca.pem
caBundle: ""

# For calls to GitLab and registries. The Kubernetes API is always called directly.
proxy:
  url: ""
  # Hosts, domains and CIDRs to call directly.
  noProxy: []

# Marks this cluster's tokens in GitLab. Default: the UID of kube-system.
# A cluster cloned from another's etcd needs its own.
clusterId: ""

# Writes to the Kubernetes API in flight.
concurrency: 16

log:
  # text or json
  format: text
  # As in RUST_LOG, such as "debug" or "info,regcred=trace".
  level: info

# Where the pods listen. "[::]" is both address families, or IPv4 on a node without IPv6.
# 0.0.0.0 is IPv4 alone.
bindAddress: "[::]"
# For probes and metrics.
httpPort: 8080
# Use the node's network, where the control plane cannot reach pods. Both ports must be
# free on the node, each replica needs a node of its own, and Pod Security must allow it.
hostNetwork: false

rights:
  # Narrow the operator's rights. Outside its own namespace it may then use
  # only Secrets of these names, no ConfigMaps and no ServiceAccounts' tokens.
  secretNames: []

identity:
  # Let the operator request ServiceAccounts' tokens, which sources with a
  # serviceAccountName need. When off, a Role can grant that for single ones.
  enabled: true

admissionPolicies:
  # On Kubernetes 1.30 and later, refuse the operator Secrets and tokens that would let it act as
  # someone else in the cluster, and keep the chart's priority class to this namespace.
  enabled: true

webhook:
  # Add pull Secrets to new pods. When off, only ServiceAccounts are patched.
  enabled: true
  # The longest that an unreachable operator delays a new pod. It never blocks one.
  timeoutSeconds: 3
  port: 9443

networkPolicy:
  enabled: false
  # NetworkPolicy peers that may scrape metrics. Empty: no one.
  metricsFrom: []
  # Peers that may call the webhook. Empty: anyone, because the API server's
  # addresses differ from cluster to cluster.
  webhookFrom: []
  # Egress rules, which must cover DNS, the Kubernetes API, GitLab and registries.
  # Empty: egress is not restricted.
  egress: []

monitoring:
  # A ServiceMonitor and a PrometheusRule. Both need the Prometheus Operator's CRDs.
  serviceMonitor: false
  rules: false
  # A ConfigMap labelled for Grafana's dashboard sidecar.
  dashboard: false
  # Put on all three, for the selectors of your Prometheus.
  labels: {}

# Put on every object of the chart, and on those that the operator makes for itself.
commonLabels: {}

# Passed to the pods as they are.
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
hostAliases: []
dnsPolicy: ""
dnsConfig: {}
