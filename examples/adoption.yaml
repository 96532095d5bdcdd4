# A chart names the pull Secret app-registry, and each deploy job writes its own short-lived password
# there. This keeps a live token in that Secret instead; neither the chart nor the job has to change.
# Entries for other registries stay, and deleting the resource gives the Secret back.
# Adoption is for pods that exist already. New ones need none: see docs/tasks/pipelines.md.
#
# First store a GitLab token that has the api scope and the Maintainer role in the project:
#   kubectl -n shop create secret generic gitlab-api --from-file=token=./token.txt
apiVersion: regcred.dev/v1
kind: RegistryCredential
metadata:
  name: app-registry
  namespace: shop
spec:
  source:
    gitlab:
      project: team/app
      apiTokenSecretRef:
        name: gitlab-api
  target:
    secret:
      adopt: true
