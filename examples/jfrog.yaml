# Pulls from JFrog Artifactory with no stored key. In JFrog, add an OpenID Connect integration for the
# cluster's issuer, and map the subject system:serviceaccount:shop:jfrog-puller to a user who may read;
# docs/reference/registries.md has the steps.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: jfrog-puller
  namespace: shop
  annotations:
    regcred.dev/identity: "true"
---
apiVersion: regcred.dev/v1
kind: RegistryCredential
metadata:
  name: jfrog
  namespace: shop
spec:
  source:
    jfrog:
      url: https://example.jfrog.io
      providerName: k8s
      serviceAccountName: jfrog-puller
