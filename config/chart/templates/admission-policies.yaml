{{- /* RBAC cannot tell Secrets by their type, or token requests by their audience. */}}
{{- $isWanted := ne (toString (.Values.admissionPolicies).enabled) "false" }}
{{- if and $isWanted (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) }}
{{- $policies := list "regcred-secret-types" "regcred-token-audiences" }}
{{- $isOperator := printf "request.userInfo.username == 'system:serviceaccount:%s:regcred'" .Release.Namespace -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: regcred-secret-types
  labels:
    {{- include "regcred.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [secrets]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: is-the-operator
      expression: {{ quote $isOperator }}
  validations:
    - expression: "!has(object.type) || !(object.type in ['kubernetes.io/service-account-token', 'bootstrap.kubernetes.io/token'])"
      reason: Forbidden
      message: regcred may not write a Secret that logs in to the cluster
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: regcred-token-audiences
  labels:
    {{- include "regcred.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [serviceaccounts/token]
        operations: [CREATE]
  matchConditions:
    - name: is-the-operator
      expression: {{ quote $isOperator }}
  validations:
    # The forms of Audience in src/source/identity.rs. A token without an audience is for the API server.
    - expression: >-
        has(object.spec.audiences) && size(object.spec.audiences) > 0 &&
        object.spec.audiences.all(audience,
        audience in ['sts.amazonaws.com', 'api://AzureADTokenExchange'] ||
        audience.startsWith('//iam.googleapis.com/projects/') ||
        audience.endsWith('.svc.id.goog') ||
        audience.startsWith('regcred.dev/'))
      reason: Forbidden
      message: regcred may request a token only for the audience of a registry
{{- if not .Values.priorityClassName }}
{{- $policies = append $policies "regcred-priority-class" }}
---
# Any pod may name any class, and with this one it could evict other teams' pods.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: regcred-priority-class
  labels:
    {{- include "regcred.labels" . | nindent 4 }}
spec:
  # Every new pod passes through it, so an error must not stop one.
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
  validations:
    - expression: "!has(object.spec.priorityClassName) || object.spec.priorityClassName != 'regcred' || request.namespace == '{{ .Release.Namespace }}'"
      reason: Forbidden
      message: the priority class regcred is only for pods in {{ .Release.Namespace }}; name another
{{- end }}
{{- range $policies }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ . }}
  labels:
    {{- include "regcred.labels" $ | nindent 4 }}
spec:
  policyName: {{ . }}
  validationActions: [Deny]
{{- end }}
{{- end }}
