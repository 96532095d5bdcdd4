# One token for every namespace, but a copy only where a pod pulls from the group. See docs/reference/pods.md.
#
# First store a GitLab token that has the api scope and the Owner role in the group:
#   kubectl -n regcred-system create secret generic gitlab-api --from-file=token=./token.txt
apiVersion: regcred.dev/v1
kind: RegistryCredential
metadata:
  name: gitlab-shared
  namespace: regcred-system
spec:
  source:
    gitlab:
      group: team
      apiTokenSecretRef:
        name: gitlab-api
  target:
    namespaces:
      selector: {}
      # Whoever can run a pod in a selected namespace can have a copy made, and read it.
      exclude: [ci-*]
    onDemand:
      enabled: true
      releaseAfter: 1h
