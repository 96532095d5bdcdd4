# Pulls from Google Artifact Registry with no stored key: a workload identity pool trusts the ServiceAccount.
# Its subject is system:serviceaccount:regcred-system:google-puller. docs/reference/registries.md has what to set up in Google Cloud.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: google-puller
  namespace: regcred-system
  annotations:
    regcred.dev/identity: "true"
---
apiVersion: regcred.dev/v1
kind: RegistryCredential
metadata:
  name: google
  namespace: regcred-system
spec:
  source:
    google:
      registry: europe-docker.pkg.dev/my-project
      serviceAccountName: google-puller
      workloadIdentityProvider: projects/123/locations/global/workloadIdentityPools/clusters/providers/prod
      # On GKE, in place of the provider:
      # gke: {project: my-project, location: europe-west1, cluster: prod}
  target:
    namespaces:
      names: [shop, review-*]
