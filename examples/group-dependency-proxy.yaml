# One token for every project of the GitLab group team and its subgroups, and for its dependency proxy:
#   registry.gitlab.com/team/app:1.0
#   gitlab.com/team/dependency_proxy/containers/alpine:3
#
# First store a GitLab token that has the api scope and the Owner role in that group:
#   kubectl -n shop create secret generic gitlab-api --from-file=token=./token.txt
apiVersion: regcred.dev/v1
kind: RegistryCredential
metadata:
  name: gitlab-team
  namespace: shop
spec:
  source:
    gitlab:
      group: team
      dependencyProxy: true
      apiTokenSecretRef:
        name: gitlab-api
