# Tells Kustomize where regcred's resources name a Secret, ConfigMap or issuer, so that a generator's hash and a
# namePrefix reach those names too. List this file under `configurations`.
nameReference:
  - kind: Secret
    fieldSpecs:
      - {group: regcred.dev, path: spec/gitlab/apiTokenSecretRef/name}
      - {group: regcred.dev, path: spec/caBundleRef/name}
      - {group: regcred.dev, path: spec/source/acr/clientSecretRef/name}
      - {group: regcred.dev, path: spec/source/ecr/accessKeySecretRef/name}
      - {group: regcred.dev, path: spec/source/gitlab/apiTokenSecretRef/name}
      - {group: regcred.dev, path: spec/source/harbor/robotSecretRef/name}
      - {group: regcred.dev, path: spec/source/secret/name}
      - {group: regcred.dev, path: spec/sources/acr/clientSecretRef/name}
      - {group: regcred.dev, path: spec/sources/caBundleRef/name}
      - {group: regcred.dev, path: spec/sources/ecr/accessKeySecretRef/name}
      - {group: regcred.dev, path: spec/sources/gitlab/apiTokenSecretRef/name}
      - {group: regcred.dev, path: spec/sources/harbor/robotSecretRef/name}
      - {group: regcred.dev, path: spec/sources/secret/name}
  - kind: ConfigMap
    fieldSpecs:
      - {group: regcred.dev, path: spec/caBundleRef/name}
      - {group: regcred.dev, path: spec/sources/caBundleRef/name}
  - kind: RegistryIssuer
    group: regcred.dev
    fieldSpecs:
      - {group: regcred.dev, path: spec/source/gitlab/issuer}
      - {group: regcred.dev, path: spec/sources/gitlab/issuer}
