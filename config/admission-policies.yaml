# Rendered from config/chart by `cargo xtask generate`. These need Kubernetes 1.30.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: regcred-secret-types
  labels:
    app.kubernetes.io/name: regcred
    app.kubernetes.io/version: "0.2.0"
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
      expression: "request.userInfo.username == 'system:serviceaccount:regcred-system:regcred'"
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
    app.kubernetes.io/name: regcred
    app.kubernetes.io/version: "0.2.0"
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
      expression: "request.userInfo.username == 'system:serviceaccount:regcred-system:regcred'"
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
---
# Any pod may name any class, and with this one it could evict other teams' pods.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: regcred-priority-class
  labels:
    app.kubernetes.io/name: regcred
    app.kubernetes.io/version: "0.2.0"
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
    - expression: "!has(object.spec.priorityClassName) || object.spec.priorityClassName != 'regcred' || request.namespace == 'regcred-system'"
      reason: Forbidden
      message: the priority class regcred is only for pods in regcred-system; name another
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: regcred-secret-types
  labels:
    app.kubernetes.io/name: regcred
    app.kubernetes.io/version: "0.2.0"
spec:
  policyName: regcred-secret-types
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: regcred-token-audiences
  labels:
    app.kubernetes.io/name: regcred
    app.kubernetes.io/version: "0.2.0"
spec:
  policyName: regcred-token-audiences
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: regcred-priority-class
  labels:
    app.kubernetes.io/name: regcred
    app.kubernetes.io/version: "0.2.0"
spec:
  policyName: regcred-priority-class
  validationActions: [Deny]
