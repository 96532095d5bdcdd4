# Argo CD reads Git and OCI charts from GitLab with tokens that are replaced every ten minutes.
#
# First store a GitLab token that has the api scope and the Owner role in the group:
#   kubectl -n argocd create secret generic gitlab-api --from-file=token=./token.txt
#
# One Git repository. Keep the .git: Argo CD does not follow GitLab's redirect to it.
apiVersion: regcred.dev/v1
kind: RegistryCredential
metadata:
  name: deploy-repository
  namespace: argocd
spec:
  source:
    gitlab:
      project: team/deploy
      scopes: [read_repository]
      apiTokenSecretRef:
        name: gitlab-api
  target:
    secret:
      type: Opaque
      labels:
        argocd.argoproj.io/secret-type: repository
      data:
        type: git
        url: https://gitlab.com/team/deploy.git
        username: $(username)
        password: $(password)
---
# Every Git repository whose URL starts with this one, unless it has a credential of its own.
apiVersion: regcred.dev/v1
kind: RegistryCredential
metadata:
  name: team-repositories
  namespace: argocd
spec:
  source:
    gitlab:
      group: team
      scopes: [read_repository]
      apiTokenSecretRef:
        name: gitlab-api
  target:
    secret:
      type: Opaque
      labels:
        argocd.argoproj.io/secret-type: repo-creds
      data:
        type: git
        url: https://gitlab.com/team/
        username: $(username)
        password: $(password)
---
# The group's Helm charts in the container registry. This URL has no scheme. For an Application whose repoURL
# starts with oci://, set type to oci, put oci:// before the URL, and leave out enableOCI.
apiVersion: regcred.dev/v1
kind: RegistryCredential
metadata:
  name: team-charts
  namespace: argocd
spec:
  source:
    gitlab:
      group: team
      apiTokenSecretRef:
        name: gitlab-api
  target:
    secret:
      type: Opaque
      labels:
        argocd.argoproj.io/secret-type: repo-creds
      data:
        type: helm
        enableOCI: "true"
        url: registry.gitlab.com/team
        username: $(username)
        password: $(password)
