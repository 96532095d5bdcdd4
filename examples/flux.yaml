# Flux reads Git, a Helm repository and OCI artifacts from GitLab with tokens that are replaced every ten minutes.
# Keep a lasting credential for the repository that installs regcred itself.
#
# First store a GitLab token that has the api scope and the Maintainer role in the project:
#   kubectl -n flux-system create secret generic gitlab-api --from-file=token=./token.txt
apiVersion: regcred.dev/v1
kind: RegistryCredential
metadata:
  name: app-login
  namespace: flux-system
spec:
  source:
    gitlab:
      project: team/app
      scopes: [read_repository, read_package_registry]
      apiTokenSecretRef:
        name: gitlab-api
  target:
    secret:
      type: kubernetes.io/basic-auth
---
apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata:
  name: app
  namespace: flux-system
spec:
  url: https://gitlab.com/team/app.git
  ref:
    branch: main
  interval: 1m
  secretRef:
    name: app-login
---
apiVersion: source.toolkit.fluxcd.io/v1
kind: HelmRepository
metadata:
  name: app
  namespace: flux-system
spec:
  url: https://gitlab.com/api/v4/projects/42/packages/helm/stable # 42 is the project's id
  interval: 10m
  secretRef:
    name: app-login
---
# An OCIRepository takes a pull Secret, which Flux's own pods have no use for.
apiVersion: regcred.dev/v1
kind: RegistryCredential
metadata:
  name: app-registry
  namespace: flux-system
spec:
  source:
    gitlab:
      project: team/app
      apiTokenSecretRef:
        name: gitlab-api
  target:
    serviceAccounts:
      patch: false
    pods:
      inject: false
---
apiVersion: source.toolkit.fluxcd.io/v1
kind: OCIRepository
metadata:
  name: app
  namespace: flux-system
spec:
  url: oci://registry.gitlab.com/team/app/manifests
  ref:
    tag: latest
  interval: 5m
  secretRef:
    name: app-registry
