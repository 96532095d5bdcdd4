# Pods that name pull Secrets of their own get none from their ServiceAccount. The webhook adds this
# one to each new pod that has an image from the project, whatever else the pod names. Injection is on
# by default; here it does the whole job, and no ServiceAccount is changed, which suits a GitOps tool
# that owns them.
#
# First store a GitLab token that has the api scope and the Maintainer role in the project:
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
  target:
    serviceAccounts:
      patch: false
    pods:
      inject: true
