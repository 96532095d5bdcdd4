# regcred itself, from your copy of this repository.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: regcred
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/platform/regcred.git
    targetRevision: main
    path: config/chart
    helm:
      valuesObject:
        image:
          repository: registry.example.com/platform/regcred
  destination:
    server: https://kubernetes.default.svc
    namespace: regcred-system
  ignoreDifferences:
    - group: admissionregistration.k8s.io
      kind: MutatingWebhookConfiguration
      name: regcred
      jsonPointers:
        - /webhooks/0/clientConfig/caBundle
        # GKE Autopilot and AKS add their own namespaces to it.
        - /webhooks/0/namespaceSelector
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true, RespectIgnoreDifferences=true]
    managedNamespaceMetadata:
      labels:
        pod-security.kubernetes.io/enforce: restricted
---
# An application whose manifests declare something that regcred also writes.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: shop
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/team/shop.git
    targetRevision: main
    path: deploy
  destination:
    server: https://kubernetes.default.svc
    namespace: shop
  ignoreDifferences:
    # A ServiceAccount that lists imagePullSecrets of its own.
    - group: ""
      kind: ServiceAccount
      name: app
      jsonPointers: [/imagePullSecrets]
    # A pull Secret that regcred has adopted.
    - group: ""
      kind: Secret
      name: gitlab
      jsonPointers: [/data/.dockerconfigjson]
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    # Without this, each sync would still undo regcred's changes.
    syncOptions: [RespectIgnoreDifferences=true]
