# A self-managed GitLab whose certificates come from your own authority.
#
# First store the API token (api scope, Maintainer role) and the authority's certificate:
#   kubectl -n shop create secret generic gitlab-api --from-file=token=./token.txt
#   kubectl -n shop create configmap company-ca --from-file=ca.crt=./company-ca.pem
#
# This is for the operator's own calls. The nodes' container runtime must trust the authority too.
apiVersion: regcred.dev/v1
kind: RegistryCredential
metadata:
  name: gitlab-internal
  namespace: shop
spec:
  source:
    gitlab:
      url: https://gitlab.example.com
      project: team/app
      apiTokenSecretRef:
        name: gitlab-api
  caBundleRef:
    kind: ConfigMap
    name: company-ca
