# Pulls from Azure Container Registry with no stored key: a managed identity trusts the ServiceAccount.
# Its subject is system:serviceaccount:regcred-system:acr-puller. docs/reference/registries.md has what to set up in Azure.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: acr-puller
  namespace: regcred-system
  annotations:
    regcred.dev/identity: "true"
---
apiVersion: regcred.dev/v1
kind: RegistryCredential
metadata:
  name: acr
  namespace: regcred-system
spec:
  source:
    acr:
      registry: example.azurecr.io
      serviceAccountName: acr-puller
      tenantId: 11111111-1111-1111-1111-111111111111
      clientId: 22222222-2222-2222-2222-222222222222
  target:
    namespaces:
      names: [shop, review-*]
