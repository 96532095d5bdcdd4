# The whole configuration of a shared cluster. Every namespace with the label team gets the pull Secret "gitlab", for
# its team's images and the platform's. It needs the Secret regcred-system/gitlab-api, with the key token.
apiVersion: regcred.dev/v1
kind: RegistryIssuer
metadata: {name: company}
spec:
  gitlab: {url: https://gitlab.example.com, apiTokenSecretRef: {name: gitlab-api}}
  grants:
    - namespaces: {selector: {}}
      paths: ["teams/$(label:team)", platform/images]
      deliver: {secretName: gitlab}
