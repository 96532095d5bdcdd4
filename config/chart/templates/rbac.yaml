{{- $secretNames := (.Values.rights).secretNames }}
{{- /* Without the policy, the operator could give its Secret the type of a ServiceAccount's token, and read that. */}}
{{- if and $secretNames (ne (toString (.Values.admissionPolicies).enabled) "false") (semverCompare "<1.30.0-0" .Capabilities.KubeVersion.Version) }}
{{- fail "rights.secretNames needs an admission policy, which takes Kubernetes 1.30. Have your own policy engine keep regcred from writing Secrets of type kubernetes.io/service-account-token, then set admissionPolicies.enabled=false" }}
{{- end -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: regcred
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "regcred.labels" . | nindent 4 }}
    # The operator's own pods must never be given a rotating token.
    regcred.dev/ignore: "true"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: regcred
  labels:
    {{- include "regcred.labels" . | nindent 4 }}
rules:
  - apiGroups: [regcred.dev]
    resources: [registrycredentials, runnercredentials]
    verbs: [get, list, watch, patch]
  - apiGroups: [regcred.dev]
    resources: [registryissuers]
    verbs: [list, watch]
  - apiGroups: [regcred.dev]
    resources: [registrycredentials/status, registryissuers/status, runnercredentials/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [secrets]
    {{- if $secretNames }}
    resourceNames: {{ toJson $secretNames }}
    # With resourceNames, create allows only a server-side apply, which has the name in its URL.
    verbs: [get, list, watch, create, patch, delete]
    {{- else }}
    verbs: [get, list, watch, create, update, patch, delete]
    {{- end }}
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [get, list, watch, patch]
  {{- if not $secretNames }}
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch]
  {{- end }}
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
  {{- if and .Values.identity.enabled (not $secretNames) }}
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    verbs: [create]
  {{- end }}
  {{- if .Values.webhook.enabled }}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [regcred]
    verbs: [get, list, watch, patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: regcred
  labels:
    {{- include "regcred.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: regcred
subjects:
  - kind: ServiceAccount
    name: regcred
    namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: regcred
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "regcred.labels" . | nindent 4 }}
rules:
  # Kubernetes cannot limit create to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [regcred]
    verbs: [get, update]
  # For the grants that deliver.
  - apiGroups: [regcred.dev]
    resources: [registrycredentials]
    verbs: [create, delete]
  {{- if $secretNames }}
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch]
  {{- if .Values.identity.enabled }}
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    verbs: [create]
  {{- end }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: regcred
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "regcred.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: regcred
subjects:
  - kind: ServiceAccount
    name: regcred
    namespace: {{ .Release.Namespace }}
