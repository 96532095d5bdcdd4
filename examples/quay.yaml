# Pulls from a Quay organization with no stored key. In Quay, add the cluster's issuer and the subject
# system:serviceaccount:shop:quay-puller to the robot's federation; docs/reference/registries.md has the steps.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: quay-puller
  namespace: shop
  annotations:
    regcred.dev/identity: "true"
---
apiVersion: regcred.dev/v1
kind: RegistryCredential
metadata:
  name: quay
  namespace: shop
spec:
  source:
    quay:
      url: https://quay.io
      robot: example+puller
      serviceAccountName: quay-puller
