# A team serves its review namespaces from its own namespace, shop. A resource outside the operator's
# namespace reaches another namespace only if that one agrees, with this annotation. It admits plain pull
# Secrets; other types, keys, labels and annotations need regcred.dev/accept-any-from.
#
# First store a GitLab token that has the api scope and the Maintainer role in the project:
#   kubectl -n shop create secret generic gitlab-api --from-file=token=./token.txt
apiVersion: v1
kind: Namespace
metadata:
  name: shop-review-1
  annotations:
    regcred.dev/accept-from: shop
---
apiVersion: regcred.dev/v1
kind: RegistryCredential
metadata:
  name: shop-registry
  namespace: shop
spec:
  source:
    gitlab:
      project: team/app
      apiTokenSecretRef:
        name: gitlab-api
  target:
    namespaces:
      names: [shop, shop-review-*]
