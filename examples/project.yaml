# Every pod in the namespace shop can pull the images of the GitLab project team/app.
#
# First store a GitLab token that has the api scope and the Maintainer role in that project:
#   kubectl -n shop create secret generic gitlab-api --from-file=token=./token.txt
apiVersion: regcred.dev/v1
kind: RegistryCredential
metadata:
  name: gitlab
  namespace: shop
spec:
  source:
    gitlab:
      project: team/app
      apiTokenSecretRef:
        name: gitlab-api
