# Rendered from config/chart by `cargo xtask generate`. Set the image in kustomization.yaml.
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: regcred
  labels:
    app.kubernetes.io/name: regcred
    app.kubernetes.io/version: "0.2.0"
# The highest that Kubernetes allows outside its own classes, which need a quota on GKE.
value: 1000000000
description: For the regcred operator, which renews the credentials that other pods pull their images with.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: regcred
  namespace: regcred-system
  labels:
    app.kubernetes.io/name: regcred
    app.kubernetes.io/version: "0.2.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: regcred
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: regcred
  namespace: regcred-system
  labels:
    app.kubernetes.io/name: regcred
    app.kubernetes.io/version: "0.2.0"
    # The operator's own pods must never be given a rotating token.
    regcred.dev/ignore: "true"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: regcred
  labels:
    app.kubernetes.io/name: regcred
    app.kubernetes.io/version: "0.2.0"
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
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch]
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
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    verbs: [create]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [regcred]
    verbs: [get, list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: regcred-view
  labels:
    app.kubernetes.io/name: regcred
    app.kubernetes.io/version: "0.2.0"
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [regcred.dev]
    # An issuer is cluster-scoped, so only a ClusterRoleBinding shows it. No built-in role may change one.
    resources: [registrycredentials, registryissuers, runnercredentials]
    verbs: [get, list, watch]
---
# Whoever writes a resource can have a Secret of its namespace sent to a URL of their choice,
# so this goes only to the roles that may read those Secrets anyway.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: regcred-edit
  labels:
    app.kubernetes.io/name: regcred
    app.kubernetes.io/version: "0.2.0"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  - apiGroups: [regcred.dev]
    resources: [registrycredentials, runnercredentials]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: regcred
  labels:
    app.kubernetes.io/name: regcred
    app.kubernetes.io/version: "0.2.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: regcred
subjects:
  - kind: ServiceAccount
    name: regcred
    namespace: regcred-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: regcred
  namespace: regcred-system
  labels:
    app.kubernetes.io/name: regcred
    app.kubernetes.io/version: "0.2.0"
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
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: regcred
  namespace: regcred-system
  labels:
    app.kubernetes.io/name: regcred
    app.kubernetes.io/version: "0.2.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: regcred
subjects:
  - kind: ServiceAccount
    name: regcred
    namespace: regcred-system
---
apiVersion: v1
kind: Service
metadata:
  name: regcred-metrics
  namespace: regcred-system
  labels:
    app.kubernetes.io/name: regcred
    app.kubernetes.io/version: "0.2.0"
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: regcred
  ports:
    - name: http
      port: 8080
      targetPort: http
---
apiVersion: v1
kind: Service
metadata:
  name: regcred-webhook
  namespace: regcred-system
  labels:
    app.kubernetes.io/name: regcred
    app.kubernetes.io/version: "0.2.0"
spec:
  selector:
    app.kubernetes.io/name: regcred
  ports:
    - name: webhook
      port: 443
      targetPort: webhook
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: regcred
  namespace: regcred-system
  labels:
    app.kubernetes.io/name: regcred
    app.kubernetes.io/version: "0.2.0"
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: regcred
  template:
    metadata:
      labels:
        app.kubernetes.io/name: regcred
        app.kubernetes.io/version: 0.2.0
    spec:
      serviceAccountName: regcred
      priorityClassName: "regcred"
      # A stop takes seconds, unless a rotation of an API token has to be seen through.
      terminationGracePeriodSeconds: 90
      # Service links would set REGCRED_* variables, which the operator reads as flags.
      enableServiceLinks: false
      # The image names the user, so that OpenShift can pick another.
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: regcred
      containers:
        - name: regcred
          image: "regcred:0.2.0"
          imagePullPolicy: IfNotPresent
          args:
            - run
            - --http-addr=[::]:8080
            - --webhook-addr=[::]:9443
            - --concurrency=16
            - --log-format=text
          env:
            - name: REGCRED_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            - name: RUST_LOG
              value: "info"
          ports:
            - name: http
              containerPort: 8080
            - name: webhook
              containerPort: 9443
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 10m
              memory: 64Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: regcred
  labels:
    app.kubernetes.io/name: regcred
    app.kubernetes.io/version: "0.2.0"
  annotations:
    # Or AKS rewrites namespaceSelector, and the next server-side apply is a conflict.
    admissions.enforcer/disabled: "true"
webhooks:
  - name: pods.regcred.dev
    admissionReviewVersions: [v1]
    # No caBundle: the operator makes the certificate and fills that in.
    clientConfig:
      service:
        name: regcred-webhook
        namespace: regcred-system
        path: /inject
        port: 443
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
        scope: Namespaced
    failurePolicy: Ignore
    timeoutSeconds: 3
    # With delivery on demand, it creates the Secret that a pod needs.
    sideEffects: NoneOnDryRun
    # A later webhook may add a sidecar whose image needs a Secret.
    reinvocationPolicy: IfNeeded
    namespaceSelector:
      matchExpressions:
      - key: kubernetes.io/metadata.name
        operator: NotIn
        values:
        - kube-system
        - regcred-system
      - key: regcred.dev/ignore
        operator: NotIn
        values:
        - "true"
    objectSelector:
      matchExpressions:
        - key: regcred.dev/ignore
          operator: NotIn
          values: ["true"]
