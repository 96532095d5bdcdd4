# regcred itself, from your copy of this repository.
apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata:
  name: regcred
  namespace: flux-system
spec:
  url: https://git.example.com/platform/regcred.git
  ref: {branch: main}
  interval: 1h
---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata:
  name: regcred
  namespace: flux-system
spec:
  releaseName: regcred
  targetNamespace: regcred-system
  storageNamespace: regcred-system
  interval: 1h
  install: {createNamespace: true}
  chart:
    spec:
      chart: config/chart
      # Otherwise Flux takes a new chart from the branch only when its version changes.
      reconcileStrategy: Revision
      sourceRef: {kind: GitRepository, name: regcred}
  values:
    image:
      repository: registry.example.com/platform/regcred
---
# The RegistryCredentials, from the cluster's own repository. It is retried until the CRDs
# exist, and is Ready once every credential is: name it in your applications' dependsOn.
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: registry-credentials
  namespace: flux-system
spec:
  sourceRef: {kind: GitRepository, name: flux-system}
  path: ./registry-credentials
  interval: 1h
  retryInterval: 30s
  prune: true
  wait: true
  timeout: 2m
