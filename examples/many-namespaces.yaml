# One token for many namespaces, present and future. A resource in the operator's namespace may
# target any of them, and the API token stays where application teams cannot read it.
#
# First store a GitLab token that has the api scope and the Owner role in the group:
#   kubectl -n regcred-system create secret generic gitlab-api --from-file=token=./token.txt
apiVersion: regcred.dev/v1
kind: RegistryCredential
metadata:
  name: gitlab-apps
  namespace: regcred-system
spec:
  source:
    gitlab:
      group: team
      apiTokenSecretRef:
        name: gitlab-api
  target:
    namespaces:
      selector:
        matchLabels:
          example.com/tier: apps
      # Whoever can run a pod in a namespace can read its copy, so leave out those that run CI jobs.
      exclude: [ci-*]
