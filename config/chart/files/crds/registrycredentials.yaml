---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: registrycredentials.regcred.dev
spec:
  group: regcred.dev
  names:
    kind: RegistryCredential
    plural: registrycredentials
    shortNames:
    - regcred
    singular: registrycredential
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.namespaces.synced
      name: Namespaces
      type: integer
    - jsonPath: .status.expiresAt
      name: Expires
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        description: >-
          A registry credential that is kept fresh and delivered to every pod that needs
          it.
        properties:
          spec:
            description: The desired credential and its targets.
            properties:
              caBundleRef:
                description: >-
                  Certificates to trust, besides the system's, when calling GitLab and the
                  registry.
                nullable: true
                properties:
                  key:
                    default: ca.crt
                    description: The key that holds the certificates, in PEM.
                    maxLength: 253
                    pattern: ^[-._a-zA-Z0-9]+$
                    type: string
                  kind:
                    default: ConfigMap
                    description: The kind of object that holds the certificates.
                    enum:
                    - ConfigMap
                    - Secret
                    type: string
                  name:
                    description: Its name, in the resource's own namespace.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                required:
                - name
                type: object
              deletionPolicy:
                default: Delete
                description: |-
                  What deleting the resource does. Delete removes Secrets, references and tokens. Retain leaves the
                  Secrets (unmarked), the references and the current token.
                enum:
                - Delete
                - Retain
                type: string
              registries:
                description: |-
                  The keys of the pull Secret, each host[:port][/path]. Default: what GitLab reports, or every entry
                  of a Docker config. Required for a username and password.
                items:
                  maxLength: 512
                  minLength: 1
                  type: string
                maxItems: 32
                type: array
              rotation:
                description: How long tokens live and how often they are replaced.
                properties:
                  interval:
                    description: "A token is replaced after this long. Default: the lesser of 10m (for Harbor 12h) and two thirds of lifetime."
                    maxLength: 32
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 90s, 15m or 24h; there is no unit for days
                      rule: self.matches('^(0|([0-9]{1,9}([.][0-9]{1,9})?(ms|s|m|h))+)$')
                  lifetime:
                    description: |-
                      A token expires this long after it is minted, unless regcred has replaced and deleted it by then.
                      Default: 24h, or the issuer's maxLifetime if that is less;
                      for Harbor 48h, rounded up to whole days.
                    maxLength: 32
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 90s, 15m or 24h; there is no unit for days
                      rule: self.matches('^(0|([0-9]{1,9}([.][0-9]{1,9})?(ms|s|m|h))+)$')
                  overlap:
                    description: "A replaced token lives on this long, for pulls that are under way. Default: 5m."
                    maxLength: 32
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 90s, 15m or 24h; there is no unit for days
                      rule: self.matches('^(0|([0-9]{1,9}([.][0-9]{1,9})?(ms|s|m|h))+)$')
                type: object
                x-kubernetes-validations:
                - message: lifetime must be at least 10s and at most 8760h
                  rule: "!has(self.lifetime) || (duration(self.lifetime) >= duration('10s') && duration(self.lifetime) <= duration('8760h'))"
                - message: interval must be at least 1s
                  rule: "!has(self.interval) || duration(self.interval) >= duration('1s')"
                - message: >-
                    interval must be at most 80% of lifetime (24h by default), to leave time for
                    retries; shorten it or raise lifetime
                  rule: "!has(self.interval) || !has(self.lifetime) || duration(self.interval).getSeconds() * 5 <= duration(self.lifetime).getSeconds() * 4"
              source:
                description: Where the credential comes from.
                nullable: true
                properties:
                  acr:
                    description: Get refresh tokens for Azure Container Registry.
                    nullable: true
                    properties:
                      clientId:
                        description: |-
                          Of the managed identity or application. Default: the ServiceAccount's annotation
                          azure.workload.identity/client-id.
                        maxLength: 64
                        minLength: 1
                        nullable: true
                        type: string
                      clientSecretRef:
                        description: An application's client secret, in place of a ServiceAccount.
                        nullable: true
                        properties:
                          key:
                            default: token
                            description: The key that holds the token.
                            maxLength: 253
                            pattern: ^[-._a-zA-Z0-9]+$
                            type: string
                          name:
                            description: The name of a Secret in the resource's own namespace.
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                            type: string
                        required:
                        - name
                        type: object
                      registry:
                        description: The registry's login server, such as example.azurecr.io. It may have a path.
                        maxLength: 512
                        minLength: 1
                        type: string
                      serviceAccountName:
                        description: "A ServiceAccount in the resource's own namespace, annotated regcred.dev/identity: \"true\"."
                        maxLength: 253
                        nullable: true
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                      tenantId:
                        description: "The Entra tenant. Default: the ServiceAccount's annotation azure.workload.identity/tenant-id."
                        maxLength: 253
                        minLength: 1
                        nullable: true
                        type: string
                    required:
                    - registry
                    type: object
                    x-kubernetes-validations:
                    - message: set exactly one of serviceAccountName and clientSecretRef
                      rule: has(self.serviceAccountName) != has(self.clientSecretRef)
                    - message: clientSecretRef needs tenantId and clientId
                      rule: "!has(self.clientSecretRef) || (has(self.tenantId) && has(self.clientId))"
                  ecr:
                    description: Get passwords for Amazon ECR.
                    nullable: true
                    properties:
                      accessKeySecretRef:
                        description: An access key, in place of a ServiceAccount.
                        nullable: true
                        properties:
                          name:
                            description: |-
                              A Secret in the resource's own namespace, with the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and
                              for a temporary key AWS_SESSION_TOKEN.
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                            type: string
                        required:
                        - name
                        type: object
                      registry:
                        description: >-
                          Such as 123456789012.dkr.ecr.eu-west-1.amazonaws.com, or public.ecr.aws. It may
                          have a path.
                        maxLength: 512
                        minLength: 1
                        type: string
                      roleArn:
                        description: "The IAM role to assume. Default: the ServiceAccount's annotation eks.amazonaws.com/role-arn."
                        maxLength: 640
                        minLength: 1
                        nullable: true
                        type: string
                      serviceAccountName:
                        description: "A ServiceAccount in the resource's own namespace, annotated regcred.dev/identity: \"true\"."
                        maxLength: 253
                        nullable: true
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                    required:
                    - registry
                    type: object
                    x-kubernetes-validations:
                    - message: set exactly one of serviceAccountName and accessKeySecretRef
                      rule: has(self.serviceAccountName) != has(self.accessKeySecretRef)
                  gitlab:
                    description: Mint short-lived GitLab deploy tokens.
                    nullable: true
                    properties:
                      apiTokenSecretRef:
                        description: The Secret that holds a GitLab API token with the api scope.
                        nullable: true
                        properties:
                          key:
                            default: token
                            description: The key that holds the token.
                            maxLength: 253
                            pattern: ^[-._a-zA-Z0-9]+$
                            type: string
                          name:
                            description: The name of a Secret in the resource's own namespace.
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                            type: string
                        required:
                        - name
                        type: object
                      dependencyProxy:
                        default: false
                        description: "Also pull through the group's dependency proxy: adds its scopes and its prefix on the GitLab host."
                        type: boolean
                      group:
                        description: "The group whose projects' images are pulled: a path, a URL or an id. Needs the Owner role."
                        maxLength: 1024
                        minLength: 1
                        minimum: 1.0
                        nullable: true
                        x-kubernetes-int-or-string: true
                      issuer:
                        description: The RegistryIssuer to ask, in place of url and apiTokenSecretRef.
                        maxLength: 253
                        nullable: true
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                      project:
                        description: "The project whose images are pulled: a path, a URL or an id. Needs the Maintainer role."
                        maxLength: 1024
                        minLength: 1
                        minimum: 1.0
                        nullable: true
                        x-kubernetes-int-or-string: true
                      scopes:
                        default:
                        - read_registry
                        description: The scopes of each deploy token.
                        items:
                          maxLength: 32
                          type: string
                        maxItems: 7
                        minItems: 1
                        type: array
                        x-kubernetes-validations:
                        - message: >-
                            a deploy token's scopes are read_repository, and read_ or write_ followed by
                            registry, package_registry or virtual_registry
                          rule: >-
                            self.all(s, s == 'read_repository' ||
                            s.matches('^(read|write)_(package_|virtual_)?registry$'))
                      url:
                        default: https://gitlab.com
                        description: >-
                          GitLab's address. It may have a port and a path. With an issuer, its default
                          means nothing.
                        maxLength: 512
                        minLength: 1
                        type: string
                    type: object
                    x-kubernetes-validations:
                    - message: set exactly one of project and group
                      rule: has(self.project) != has(self.group)
                    - message: set exactly one of issuer and apiTokenSecretRef
                      rule: has(self.issuer) != has(self.apiTokenSecretRef)
                    - message: the issuer says where GitLab is; remove url
                      rule: "!has(self.issuer) || self.url == 'https://gitlab.com'"
                    - message: "dependencyProxy needs a group: GitLab's proxy accepts only group tokens"
                      rule: "!self.dependencyProxy || has(self.group)"
                  google:
                    description: Get access tokens for Google Artifact Registry.
                    nullable: true
                    properties:
                      gke:
                        description: This cluster, if it is GKE with Workload Identity Federation.
                        nullable: true
                        properties:
                          cluster:
                            description: The cluster's name.
                            maxLength: 63
                            minLength: 1
                            type: string
                          location:
                            description: The cluster's region or zone.
                            maxLength: 63
                            minLength: 1
                            type: string
                          project:
                            description: The ID of the cluster's project.
                            maxLength: 63
                            minLength: 1
                            type: string
                        required:
                        - cluster
                        - location
                        - project
                        type: object
                      impersonate:
                        description: |-
                          The Google service account to act as. Default: the ServiceAccount's annotation
                          iam.gke.io/gcp-service-account, else none.
                        maxLength: 254
                        minLength: 1
                        nullable: true
                        type: string
                      registry:
                        description: Such as europe-docker.pkg.dev/my-project, or gcr.io. The path is optional.
                        maxLength: 512
                        minLength: 1
                        type: string
                      serviceAccountName:
                        description: "A ServiceAccount in the resource's own namespace, annotated regcred.dev/identity: \"true\"."
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                      workloadIdentityProvider:
                        description: "The provider that trusts this cluster: projects/NUMBER/locations/global/workloadIdentityPools/POOL/providers/ID."
                        maxLength: 256
                        minLength: 1
                        nullable: true
                        type: string
                    required:
                    - registry
                    - serviceAccountName
                    type: object
                    x-kubernetes-validations:
                    - message: set exactly one of workloadIdentityProvider and gke
                      rule: has(self.workloadIdentityProvider) != has(self.gke)
                  harbor:
                    description: >-
                      Make Harbor robot accounts that may only pull, and delete them when they are
                      replaced.
                    nullable: true
                    properties:
                      project:
                        description: The name of the project whose images are pulled.
                        maxLength: 200
                        pattern: ^[a-z0-9]+([._-][a-z0-9]+)*$
                        type: string
                      robotSecretRef:
                        description: The Secret of an account that may create, list and delete the project's robots.
                        properties:
                          name:
                            description: A Secret in the resource's own namespace, with the keys username and password.
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                            type: string
                        required:
                        - name
                        type: object
                      url:
                        description: Harbor's address.
                        maxLength: 512
                        minLength: 1
                        type: string
                    required:
                    - project
                    - robotSecretRef
                    - url
                    type: object
                  jfrog:
                    description: Exchange a ServiceAccount's token for a JFrog access token.
                    nullable: true
                    properties:
                      projectKey:
                        description: >-
                          The key of the JFrog project that holds the identity mapping, if it is not a
                          global one.
                        maxLength: 64
                        minLength: 1
                        nullable: true
                        type: string
                      providerName:
                        description: The name of the OpenID Connect integration that trusts this cluster.
                        maxLength: 255
                        minLength: 1
                        type: string
                      serviceAccountName:
                        description: "A ServiceAccount in the resource's own namespace, with the annotation regcred.dev/identity: \"true\"."
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                      url:
                        description: The address of the JFrog platform.
                        maxLength: 512
                        minLength: 1
                        type: string
                    required:
                    - providerName
                    - serviceAccountName
                    - url
                    type: object
                  quay:
                    description: Exchange a ServiceAccount's token for a Quay robot's.
                    nullable: true
                    properties:
                      robot:
                        description: >-
                          The robot account, as ORGANIZATION+NAME. Its federation must list the
                          ServiceAccount.
                        maxLength: 255
                        pattern: ^[a-z0-9][a-z0-9._-]*\+[a-z0-9][a-z0-9._-]*$
                        type: string
                      serviceAccountName:
                        description: "A ServiceAccount in the resource's own namespace, with the annotation regcred.dev/identity: \"true\"."
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                      url:
                        default: https://quay.io
                        description: Quay's address.
                        maxLength: 512
                        minLength: 1
                        type: string
                    required:
                    - robot
                    - serviceAccountName
                    type: object
                  secret:
                    description: Copy a credential for any registry from a Secret.
                    nullable: true
                    properties:
                      name:
                        description: >-
                          A Secret in the resource's own namespace, with a Docker config or the keys
                          username and password.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                      passwordKey:
                        description: "The key that holds the password. Default: password."
                        maxLength: 253
                        nullable: true
                        pattern: ^[-._a-zA-Z0-9]+$
                        type: string
                      usernameKey:
                        description: "The key that holds the user name. Default: username."
                        maxLength: 253
                        nullable: true
                        pattern: ^[-._a-zA-Z0-9]+$
                        type: string
                    required:
                    - name
                    type: object
                type: object
                x-kubernetes-validations:
                - message: set exactly one of gitlab, secret, ecr, google, acr, harbor, quay, jfrog
                  rule: "[has(self.gitlab), has(self.secret), has(self.ecr), has(self.google), has(self.acr), has(self.harbor), has(self.quay), has(self.jfrog)].exists_one(given, given)"
              sources:
                description: >-
                  Several sources in place of source, merged into one Secret. Of two with the
                  same key, the earlier wins.
                items:
                  properties:
                    acr:
                      description: Get refresh tokens for Azure Container Registry.
                      nullable: true
                      properties:
                        clientId:
                          description: |-
                            Of the managed identity or application. Default: the ServiceAccount's annotation
                            azure.workload.identity/client-id.
                          maxLength: 64
                          minLength: 1
                          nullable: true
                          type: string
                        clientSecretRef:
                          description: An application's client secret, in place of a ServiceAccount.
                          nullable: true
                          properties:
                            key:
                              default: token
                              description: The key that holds the token.
                              maxLength: 253
                              pattern: ^[-._a-zA-Z0-9]+$
                              type: string
                            name:
                              description: The name of a Secret in the resource's own namespace.
                              maxLength: 253
                              pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                              type: string
                          required:
                          - name
                          type: object
                        registry:
                          description: The registry's login server, such as example.azurecr.io. It may have a path.
                          maxLength: 512
                          minLength: 1
                          type: string
                        serviceAccountName:
                          description: "A ServiceAccount in the resource's own namespace, annotated regcred.dev/identity: \"true\"."
                          maxLength: 253
                          nullable: true
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                        tenantId:
                          description: "The Entra tenant. Default: the ServiceAccount's annotation azure.workload.identity/tenant-id."
                          maxLength: 253
                          minLength: 1
                          nullable: true
                          type: string
                      required:
                      - registry
                      type: object
                      x-kubernetes-validations:
                      - message: set exactly one of serviceAccountName and clientSecretRef
                        rule: has(self.serviceAccountName) != has(self.clientSecretRef)
                      - message: clientSecretRef needs tenantId and clientId
                        rule: "!has(self.clientSecretRef) || (has(self.tenantId) && has(self.clientId))"
                    caBundleRef:
                      description: "Certificates to trust for this source. Default: spec.caBundleRef."
                      nullable: true
                      properties:
                        key:
                          default: ca.crt
                          description: The key that holds the certificates, in PEM.
                          maxLength: 253
                          pattern: ^[-._a-zA-Z0-9]+$
                          type: string
                        kind:
                          default: ConfigMap
                          description: The kind of object that holds the certificates.
                          enum:
                          - ConfigMap
                          - Secret
                          type: string
                        name:
                          description: Its name, in the resource's own namespace.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                      required:
                      - name
                      type: object
                    ecr:
                      description: Get passwords for Amazon ECR.
                      nullable: true
                      properties:
                        accessKeySecretRef:
                          description: An access key, in place of a ServiceAccount.
                          nullable: true
                          properties:
                            name:
                              description: |-
                                A Secret in the resource's own namespace, with the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and
                                for a temporary key AWS_SESSION_TOKEN.
                              maxLength: 253
                              pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                              type: string
                          required:
                          - name
                          type: object
                        registry:
                          description: >-
                            Such as 123456789012.dkr.ecr.eu-west-1.amazonaws.com, or public.ecr.aws. It may
                            have a path.
                          maxLength: 512
                          minLength: 1
                          type: string
                        roleArn:
                          description: "The IAM role to assume. Default: the ServiceAccount's annotation eks.amazonaws.com/role-arn."
                          maxLength: 640
                          minLength: 1
                          nullable: true
                          type: string
                        serviceAccountName:
                          description: "A ServiceAccount in the resource's own namespace, annotated regcred.dev/identity: \"true\"."
                          maxLength: 253
                          nullable: true
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                      required:
                      - registry
                      type: object
                      x-kubernetes-validations:
                      - message: set exactly one of serviceAccountName and accessKeySecretRef
                        rule: has(self.serviceAccountName) != has(self.accessKeySecretRef)
                    gitlab:
                      description: Mint short-lived GitLab deploy tokens.
                      nullable: true
                      properties:
                        apiTokenSecretRef:
                          description: The Secret that holds a GitLab API token with the api scope.
                          nullable: true
                          properties:
                            key:
                              default: token
                              description: The key that holds the token.
                              maxLength: 253
                              pattern: ^[-._a-zA-Z0-9]+$
                              type: string
                            name:
                              description: The name of a Secret in the resource's own namespace.
                              maxLength: 253
                              pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                              type: string
                          required:
                          - name
                          type: object
                        dependencyProxy:
                          default: false
                          description: "Also pull through the group's dependency proxy: adds its scopes and its prefix on the GitLab host."
                          type: boolean
                        group:
                          description: "The group whose projects' images are pulled: a path, a URL or an id. Needs the Owner role."
                          maxLength: 1024
                          minLength: 1
                          minimum: 1.0
                          nullable: true
                          x-kubernetes-int-or-string: true
                        issuer:
                          description: The RegistryIssuer to ask, in place of url and apiTokenSecretRef.
                          maxLength: 253
                          nullable: true
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                        project:
                          description: "The project whose images are pulled: a path, a URL or an id. Needs the Maintainer role."
                          maxLength: 1024
                          minLength: 1
                          minimum: 1.0
                          nullable: true
                          x-kubernetes-int-or-string: true
                        scopes:
                          default:
                          - read_registry
                          description: The scopes of each deploy token.
                          items:
                            maxLength: 32
                            type: string
                          maxItems: 7
                          minItems: 1
                          type: array
                          x-kubernetes-validations:
                          - message: >-
                              a deploy token's scopes are read_repository, and read_ or write_ followed by
                              registry, package_registry or virtual_registry
                            rule: >-
                              self.all(s, s == 'read_repository' ||
                              s.matches('^(read|write)_(package_|virtual_)?registry$'))
                        url:
                          default: https://gitlab.com
                          description: >-
                            GitLab's address. It may have a port and a path. With an issuer, its default
                            means nothing.
                          maxLength: 512
                          minLength: 1
                          type: string
                      type: object
                      x-kubernetes-validations:
                      - message: set exactly one of project and group
                        rule: has(self.project) != has(self.group)
                      - message: set exactly one of issuer and apiTokenSecretRef
                        rule: has(self.issuer) != has(self.apiTokenSecretRef)
                      - message: the issuer says where GitLab is; remove url
                        rule: "!has(self.issuer) || self.url == 'https://gitlab.com'"
                      - message: "dependencyProxy needs a group: GitLab's proxy accepts only group tokens"
                        rule: "!self.dependencyProxy || has(self.group)"
                    google:
                      description: Get access tokens for Google Artifact Registry.
                      nullable: true
                      properties:
                        gke:
                          description: This cluster, if it is GKE with Workload Identity Federation.
                          nullable: true
                          properties:
                            cluster:
                              description: The cluster's name.
                              maxLength: 63
                              minLength: 1
                              type: string
                            location:
                              description: The cluster's region or zone.
                              maxLength: 63
                              minLength: 1
                              type: string
                            project:
                              description: The ID of the cluster's project.
                              maxLength: 63
                              minLength: 1
                              type: string
                          required:
                          - cluster
                          - location
                          - project
                          type: object
                        impersonate:
                          description: |-
                            The Google service account to act as. Default: the ServiceAccount's annotation
                            iam.gke.io/gcp-service-account, else none.
                          maxLength: 254
                          minLength: 1
                          nullable: true
                          type: string
                        registry:
                          description: Such as europe-docker.pkg.dev/my-project, or gcr.io. The path is optional.
                          maxLength: 512
                          minLength: 1
                          type: string
                        serviceAccountName:
                          description: "A ServiceAccount in the resource's own namespace, annotated regcred.dev/identity: \"true\"."
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                        workloadIdentityProvider:
                          description: "The provider that trusts this cluster: projects/NUMBER/locations/global/workloadIdentityPools/POOL/providers/ID."
                          maxLength: 256
                          minLength: 1
                          nullable: true
                          type: string
                      required:
                      - registry
                      - serviceAccountName
                      type: object
                      x-kubernetes-validations:
                      - message: set exactly one of workloadIdentityProvider and gke
                        rule: has(self.workloadIdentityProvider) != has(self.gke)
                    harbor:
                      description: >-
                        Make Harbor robot accounts that may only pull, and delete them when they are
                        replaced.
                      nullable: true
                      properties:
                        project:
                          description: The name of the project whose images are pulled.
                          maxLength: 200
                          pattern: ^[a-z0-9]+([._-][a-z0-9]+)*$
                          type: string
                        robotSecretRef:
                          description: The Secret of an account that may create, list and delete the project's robots.
                          properties:
                            name:
                              description: A Secret in the resource's own namespace, with the keys username and password.
                              maxLength: 253
                              pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                              type: string
                          required:
                          - name
                          type: object
                        url:
                          description: Harbor's address.
                          maxLength: 512
                          minLength: 1
                          type: string
                      required:
                      - project
                      - robotSecretRef
                      - url
                      type: object
                    jfrog:
                      description: Exchange a ServiceAccount's token for a JFrog access token.
                      nullable: true
                      properties:
                        projectKey:
                          description: >-
                            The key of the JFrog project that holds the identity mapping, if it is not a
                            global one.
                          maxLength: 64
                          minLength: 1
                          nullable: true
                          type: string
                        providerName:
                          description: The name of the OpenID Connect integration that trusts this cluster.
                          maxLength: 255
                          minLength: 1
                          type: string
                        serviceAccountName:
                          description: "A ServiceAccount in the resource's own namespace, with the annotation regcred.dev/identity: \"true\"."
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                        url:
                          description: The address of the JFrog platform.
                          maxLength: 512
                          minLength: 1
                          type: string
                      required:
                      - providerName
                      - serviceAccountName
                      - url
                      type: object
                    name:
                      description: >-
                        Tells it from the others in status, metrics and token names. A new name mints a
                        new token.
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    quay:
                      description: Exchange a ServiceAccount's token for a Quay robot's.
                      nullable: true
                      properties:
                        robot:
                          description: >-
                            The robot account, as ORGANIZATION+NAME. Its federation must list the
                            ServiceAccount.
                          maxLength: 255
                          pattern: ^[a-z0-9][a-z0-9._-]*\+[a-z0-9][a-z0-9._-]*$
                          type: string
                        serviceAccountName:
                          description: "A ServiceAccount in the resource's own namespace, with the annotation regcred.dev/identity: \"true\"."
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                        url:
                          default: https://quay.io
                          description: Quay's address.
                          maxLength: 512
                          minLength: 1
                          type: string
                      required:
                      - robot
                      - serviceAccountName
                      type: object
                    registries:
                      description: "Its keys in the pull Secret, each host[:port][/path]. Default: what the source reports."
                      items:
                        maxLength: 512
                        minLength: 1
                        type: string
                      maxItems: 32
                      type: array
                    rotation:
                      description: Each field defaults to that of spec.rotation.
                      properties:
                        interval:
                          description: "A token is replaced after this long. Default: the lesser of 10m (for Harbor 12h) and two thirds of lifetime."
                          maxLength: 32
                          nullable: true
                          type: string
                          x-kubernetes-validations:
                          - message: must be a duration such as 90s, 15m or 24h; there is no unit for days
                            rule: self.matches('^(0|([0-9]{1,9}([.][0-9]{1,9})?(ms|s|m|h))+)$')
                        lifetime:
                          description: |-
                            A token expires this long after it is minted, unless regcred has replaced and deleted it by then.
                            Default: 24h, or the issuer's maxLifetime if that is less;
                            for Harbor 48h, rounded up to whole days.
                          maxLength: 32
                          nullable: true
                          type: string
                          x-kubernetes-validations:
                          - message: must be a duration such as 90s, 15m or 24h; there is no unit for days
                            rule: self.matches('^(0|([0-9]{1,9}([.][0-9]{1,9})?(ms|s|m|h))+)$')
                        overlap:
                          description: "A replaced token lives on this long, for pulls that are under way. Default: 5m."
                          maxLength: 32
                          nullable: true
                          type: string
                          x-kubernetes-validations:
                          - message: must be a duration such as 90s, 15m or 24h; there is no unit for days
                            rule: self.matches('^(0|([0-9]{1,9}([.][0-9]{1,9})?(ms|s|m|h))+)$')
                      type: object
                      x-kubernetes-validations:
                      - message: lifetime must be at least 10s and at most 8760h
                        rule: "!has(self.lifetime) || (duration(self.lifetime) >= duration('10s') && duration(self.lifetime) <= duration('8760h'))"
                      - message: interval must be at least 1s
                        rule: "!has(self.interval) || duration(self.interval) >= duration('1s')"
                      - message: >-
                          interval must be at most 80% of lifetime (24h by default), to leave time for
                          retries; shorten it or raise lifetime
                        rule: "!has(self.interval) || !has(self.lifetime) || duration(self.interval).getSeconds() * 5 <= duration(self.lifetime).getSeconds() * 4"
                    secret:
                      description: Copy a credential for any registry from a Secret.
                      nullable: true
                      properties:
                        name:
                          description: >-
                            A Secret in the resource's own namespace, with a Docker config or the keys
                            username and password.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                        passwordKey:
                          description: "The key that holds the password. Default: password."
                          maxLength: 253
                          nullable: true
                          pattern: ^[-._a-zA-Z0-9]+$
                          type: string
                        usernameKey:
                          description: "The key that holds the user name. Default: username."
                          maxLength: 253
                          nullable: true
                          pattern: ^[-._a-zA-Z0-9]+$
                          type: string
                      required:
                      - name
                      type: object
                  required:
                  - name
                  type: object
                  x-kubernetes-validations:
                  - message: set exactly one of gitlab, secret, ecr, google, acr, harbor, quay, jfrog
                    rule: "[has(self.gitlab), has(self.secret), has(self.ecr), has(self.google), has(self.acr), has(self.harbor), has(self.quay), has(self.jfrog)].exists_one(given, given)"
                  - message: >-
                      rotation applies only to a source that mints tokens; remove it, and change the
                      source Secret to rotate
                    rule: "!has(self.rotation) || !has(self.secret)"
                  - message: >-
                      this source decides how long its tokens live, and cannot revoke them; remove
                      lifetime and overlap
                    rule: >-
                      has(self.secret) || has(self.gitlab) || has(self.harbor) || !has(self.rotation)
                      || !(has(self.rotation.lifetime) || has(self.rotation.overlap))
                maxItems: 32
                minItems: 1
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              suspend:
                default: false
                description: >-
                  Stop minting, revoking and writing, so that tokens run out. Never blocks
                  deletion.
                type: boolean
              target:
                description: Where the credential goes.
                properties:
                  namespaces:
                    description: |-
                      The namespaces that get the Secret. Default: the resource's own. Globs and selectors skip
                      the namespaces of Kubernetes, OpenShift, GKE, AKS and the operator, those with a RunnerCredential, and
                      those that the operator is told to protect; an exact name reaches them.
                    properties:
                      exclude:
                        description: Names or globs to leave out, whatever else matches.
                        items:
                          maxLength: 253
                          pattern: ^[-.a-z0-9*?]+$
                          type: string
                        maxItems: 1000
                        type: array
                        x-kubernetes-validations:
                        - message: may hold at most 64 globs; use a selector for more
                          rule: self.filter(name, name.contains('*') || name.contains('?')).size() <= 64
                      names:
                        description: Names, or globs with `*` and `?`. With a selector as well, both must match.
                        items:
                          maxLength: 253
                          pattern: ^[-.a-z0-9*?]+$
                          type: string
                        maxItems: 1000
                        nullable: true
                        type: array
                        x-kubernetes-validations:
                        - message: must not be empty; leave it out for the default, or use ['*'] for all
                          rule: size(self) > 0
                        - message: may hold at most 64 globs; use a selector for more
                          rule: self.filter(name, name.contains('*') || name.contains('?')).size() <= 64
                      selector:
                        description: A label selector. An empty one matches all.
                        nullable: true
                        properties:
                          matchExpressions:
                            description: Requirements that must all hold.
                            items:
                              properties:
                                key:
                                  description: The label's key.
                                  maxLength: 317
                                  minLength: 1
                                  type: string
                                operator:
                                  description: How the label relates to the values.
                                  enum:
                                  - In
                                  - NotIn
                                  - Exists
                                  - DoesNotExist
                                  type: string
                                values:
                                  description: The values for In and NotIn.
                                  items:
                                    maxLength: 63
                                    type: string
                                  maxItems: 256
                                  type: array
                              required:
                              - key
                              - operator
                              type: object
                              x-kubernetes-validations:
                              - message: In and NotIn need values; Exists and DoesNotExist take none
                                rule: >-
                                  (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) >
                                  0)
                            maxItems: 64
                            type: array
                          matchLabels:
                            additionalProperties:
                              maxLength: 63
                              type: string
                            description: Labels that must all be present with these values.
                            maxProperties: 64
                            type: object
                        type: object
                    type: object
                  onDemand:
                    description: Deliver only to those of the namespaces where a pod needs the Secret.
                    nullable: true
                    properties:
                      enabled:
                        default: false
                        description: |-
                          A namespace gets the Secret when it has an unfinished pod, of a selected ServiceAccount, with an image
                          from these registries. Its first pod then needs a running operator.
                        type: boolean
                      releaseAfter:
                        description: "The Secret and its references go when no pod has needed them for this long. Default: 1h."
                        maxLength: 32
                        nullable: true
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration such as 90s, 15m or 24h; there is no unit for days
                          rule: self.matches('^(0|([0-9]{1,9}([.][0-9]{1,9})?(ms|s|m|h))+)$')
                    type: object
                    x-kubernetes-validations:
                    - message: releaseAfter must be at least 10s and at most 8760h
                      rule: "!has(self.releaseAfter) || (duration(self.releaseAfter) >= duration('10s') && duration(self.releaseAfter) <= duration('8760h'))"
                  pods:
                    description: What is done for pods that a ServiceAccount does not help.
                    properties:
                      inject:
                        default: true
                        description: Add the Secret to new pods that pull from these registries. Needs the webhook.
                        type: boolean
                      replaceStuck:
                        default: true
                        description: >-
                          Evict pods that were created without the Secret and cannot start, so that their
                          controller makes them again.
                        type: boolean
                    type: object
                  secret:
                    description: The pull Secret that each target namespace gets.
                    properties:
                      adopt:
                        default: false
                        description: Take over a Secret of this name that someone else made.
                        type: boolean
                      adoptionPolicy:
                        description: |-
                          Share, the default, keeps an adopted Secret's other entries, and gives it back on release. Replace drops
                          them for good, and makes it an ordinary copy.
                        enum:
                        - Share
                        - Replace
                        type: string
                      annotations:
                        additionalProperties:
                          maxLength: 4096
                          type: string
                        description: Annotations for every copy. None is inherited from the resource.
                        maxProperties: 32
                        type: object
                        x-kubernetes-validations:
                        - message: >-
                            each key must be a name of at most 63 letters, digits, '-', '_' and '.', after
                            an optional prefix such as example.com/
                          rule: >-
                            self.all(key,
                            key.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$') &&
                            key.indexOf('/') <= 253)
                        - message: keys that start with regcred.dev/ are set by regcred itself; remove them
                          rule: self.all(key, !key.startsWith('regcred.dev/'))
                      data:
                        additionalProperties:
                          maxLength: 8192
                          type: string
                        description: |-
                          Keys besides the type's own. $(username), $(password) and $(auth) are replaced; with sources they are
                          $(NAME.username) and so on. $$( is a literal $(.
                        maxProperties: 16
                        type: object
                      labels:
                        additionalProperties:
                          maxLength: 63
                          pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                          type: string
                        description: Labels for every copy. None is inherited from the resource.
                        maxProperties: 32
                        type: object
                        x-kubernetes-validations:
                        - message: >-
                            each key must be a name of at most 63 letters, digits, '-', '_' and '.', after
                            an optional prefix such as example.com/
                          rule: >-
                            self.all(key,
                            key.matches('^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$') &&
                            key.indexOf('/') <= 253)
                        - message: keys that start with regcred.dev/ are set by regcred itself; remove them
                          rule: self.all(key, !key.startsWith('regcred.dev/'))
                      name:
                        description: "The Secret's name. Default: the resource's name."
                        maxLength: 253
                        nullable: true
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        type: string
                      type:
                        description: "Default: kubernetes.io/dockerconfigjson, the only type that is added to ServiceAccounts and pods."
                        enum:
                        - kubernetes.io/dockerconfigjson
                        - kubernetes.io/basic-auth
                        - Opaque
                        type: string
                    type: object
                    x-kubernetes-validations:
                    - message: >-
                        only a Docker config can be shared; to adopt a Secret with data or another
                        type, set adoptionPolicy to Replace
                      rule: "!self.adopt || (has(self.adoptionPolicy) && self.adoptionPolicy == 'Replace') || (!has(self.data) && (!has(self.type) || self.type == 'kubernetes.io/dockerconfigjson'))"
                  serviceAccounts:
                    description: "The ServiceAccounts whose pods get the Secret. Default: all."
                    properties:
                      exclude:
                        description: Names or globs to leave out, whatever else matches.
                        items:
                          maxLength: 253
                          pattern: ^[-.a-z0-9*?]+$
                          type: string
                        maxItems: 1000
                        type: array
                        x-kubernetes-validations:
                        - message: may hold at most 64 globs; use a selector for more
                          rule: self.filter(name, name.contains('*') || name.contains('?')).size() <= 64
                      mountable:
                        description: >-
                          Also list the Secret under their secrets, which Tekton and OpenShift's builds
                          read.
                        type: boolean
                      names:
                        description: Names, or globs with `*` and `?`. With a selector as well, both must match.
                        items:
                          maxLength: 253
                          pattern: ^[-.a-z0-9*?]+$
                          type: string
                        maxItems: 1000
                        nullable: true
                        type: array
                        x-kubernetes-validations:
                        - message: must not be empty; leave it out for the default, or use ['*'] for all
                          rule: size(self) > 0
                        - message: may hold at most 64 globs; use a selector for more
                          rule: self.filter(name, name.contains('*') || name.contains('?')).size() <= 64
                      patch:
                        default: true
                        description: Add the Secret to the imagePullSecrets of the selected ServiceAccounts.
                        type: boolean
                      selector:
                        description: A label selector. An empty one matches all.
                        nullable: true
                        properties:
                          matchExpressions:
                            description: Requirements that must all hold.
                            items:
                              properties:
                                key:
                                  description: The label's key.
                                  maxLength: 317
                                  minLength: 1
                                  type: string
                                operator:
                                  description: How the label relates to the values.
                                  enum:
                                  - In
                                  - NotIn
                                  - Exists
                                  - DoesNotExist
                                  type: string
                                values:
                                  description: The values for In and NotIn.
                                  items:
                                    maxLength: 63
                                    type: string
                                  maxItems: 256
                                  type: array
                              required:
                              - key
                              - operator
                              type: object
                              x-kubernetes-validations:
                              - message: In and NotIn need values; Exists and DoesNotExist take none
                                rule: >-
                                  (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) >
                                  0)
                            maxItems: 64
                            type: array
                          matchLabels:
                            additionalProperties:
                              maxLength: 63
                              type: string
                            description: Labels that must all be present with these values.
                            maxProperties: 64
                            type: object
                        type: object
                    type: object
                type: object
                x-kubernetes-validations:
                - message: >-
                    pods need only a pull Secret, so no other type would ever be delivered on
                    demand; remove onDemand or secret.type
                  rule: "!has(self.onDemand) || !self.onDemand.enabled || !has(self.secret) || !has(self.secret.type) || self.secret.type == 'kubernetes.io/dockerconfigjson'"
              verify:
                description: How the credential is proved to work.
                properties:
                  enabled:
                    default: true
                    description: >-
                      Log in to the registry with each credential before it is delivered, and every
                      few minutes after.
                    type: boolean
                  images:
                    description: Also prove that these images can be pulled. The result never affects Ready.
                    items:
                      maxLength: 512
                      minLength: 1
                      type: string
                    maxItems: 16
                    type: array
                type: object
            type: object
            x-kubernetes-validations:
            - message: set exactly one of source and sources
              rule: has(self.source) != has(self.sources)
            - message: registries goes only with source; give each item of sources its own
              rule: "!has(self.registries) || !has(self.sources)"
            - message: >-
                rotation applies only to a source that mints tokens; remove it, and change the
                source Secret to rotate
              rule: "!has(self.rotation) || !has(self.source) || !has(self.source.secret)"
            - message: >-
                this source decides how long its tokens live, and cannot revoke them; remove
                lifetime and overlap
              rule: "!has(self.source) || has(self.source.secret) || has(self.source.gitlab) || has(self.source.harbor) || !has(self.rotation) || !(has(self.rotation.lifetime) || has(self.rotation.overlap))"
            - message: >-
                interval must be at most 80% of lifetime (24h by default), to leave time for
                retries; shorten it or raise lifetime
              rule: "!has(self.source) || !has(self.source.gitlab) || !has(self.rotation) || !has(self.rotation.interval) || has(self.rotation.lifetime) || duration(self.rotation.interval).getSeconds() <= 69120"
            - message: >-
                gitlab.scopes must include read_registry, or the token cannot pull; for Git or
                packages alone, set another target.secret.type
              rule: >-
                (has(self.target) && has(self.target.secret) && has(self.target.secret.type) &&
                self.target.secret.type != 'kubernetes.io/dockerconfigjson') ||
                !has(self.source) || !has(self.source.gitlab) || self.source.gitlab.dependencyProxy ||
                'read_registry' in self.source.gitlab.scopes || 'read_virtual_registry' in
                self.source.gitlab.scopes
            - message: >-
                gitlab.scopes must include read_registry, or the token cannot pull; for Git or
                packages alone, set another target.secret.type
              rule: >-
                (has(self.target) && has(self.target.secret) && has(self.target.secret.type) &&
                self.target.secret.type != 'kubernetes.io/dockerconfigjson') ||
                !has(self.sources) || self.sources.all(item, !has(item.gitlab) || item.gitlab.dependencyProxy ||
                'read_registry' in item.gitlab.scopes || 'read_virtual_registry' in
                item.gitlab.scopes)
          status:
            default:
              observedGeneration: -1
            description: What the operator last saw.
            nullable: true
            properties:
              apiTokenExpiresAt:
                description: When the GitLab API token expires.
                format: date-time
                nullable: true
                type: string
              conditions:
                description: >-
                  Ready, Issued, Verified, Delivered, PodsPulling, ApiTokenFresh, Reconciling and
                  Stalled.
                items:
                  properties:
                    lastTransitionTime:
                      description: When the status last changed.
                      format: date-time
                      type: string
                    message:
                      description: The cause and the cure.
                      type: string
                    observedGeneration:
                      description: The generation of the spec that it describes.
                      format: int64
                      nullable: true
                      type: integer
                    reason:
                      description: Why, in one word.
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: What the condition is about.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              expiresAt:
                description: When the delivered token expires.
                format: date-time
                nullable: true
                type: string
              issuedAt:
                description: When the delivered credential was minted or read.
                format: date-time
                nullable: true
                type: string
              lastHandledRotate:
                description: The last value of the regcred.dev/rotate annotation that was acted on.
                nullable: true
                type: string
              namespaces:
                description: How many namespaces are meant, and how many are served.
                nullable: true
                properties:
                  eligible:
                    description: With delivery on demand, the namespaces that the resource selects.
                    format: int64
                    nullable: true
                    type: integer
                  synced:
                    description: Those whose Secret and ServiceAccounts are as asked.
                    format: int64
                    type: integer
                  targeted:
                    description: >-
                      The namespaces that the resource selects or, with delivery on demand, those of
                      them that are in use.
                    format: int64
                    type: integer
                required:
                - synced
                - targeted
                type: object
              nextRotationAt:
                description: When the next token is due.
                format: date-time
                nullable: true
                type: string
              observedGeneration:
                description: The generation of the spec that this status describes.
                format: int64
                nullable: true
                type: integer
              problems:
                description: Up to ten objects that are not as asked.
                items:
                  properties:
                    message:
                      description: The cause and the cure.
                      type: string
                    object:
                      description: The object, as `Kind NAMESPACE/NAME`.
                      type: string
                    reason:
                      description: The cause, in one word.
                      type: string
                  required:
                  - message
                  - object
                  - reason
                  type: object
                maxItems: 10
                type: array
              registries:
                description: The keys of the delivered pull Secret. A Secret of another type has none.
                items:
                  type: string
                type: array
              sources:
                description: How each item of spec.sources stands.
                items:
                  properties:
                    expiresAt:
                      description: When its token expires.
                      format: date-time
                      nullable: true
                      type: string
                    issuedAt:
                      description: When its credential was minted or read.
                      format: date-time
                      nullable: true
                      type: string
                    message:
                      description: The cause and the cure.
                      type: string
                    name:
                      description: As in spec.sources.
                      type: string
                    nextRotationAt:
                      description: When its next token is due.
                      format: date-time
                      nullable: true
                      type: string
                    ready:
                      description: Whether it has a credential that works.
                      type: boolean
                    reason:
                      description: What is amiss, in one word, even while it is ready. Otherwise Succeeded.
                      type: string
                    registries:
                      description: The keys that it yields.
                      items:
                        type: string
                      type: array
                    username:
                      description: The user name of its token, if regcred minted it and can revoke it.
                      nullable: true
                      type: string
                  required:
                  - message
                  - name
                  - ready
                  - reason
                  type: object
                maxItems: 32
                type: array
              username:
                description: The user name of the delivered token, if regcred minted it and can revoke it.
                nullable: true
                type: string
              warnings:
                description: Up to ten things that work as asked, and deserve a look.
                items:
                  properties:
                    message:
                      description: The cause and the cure.
                      type: string
                    object:
                      description: The object, as `Kind NAMESPACE/NAME`.
                      type: string
                    reason:
                      description: The cause, in one word.
                      type: string
                  required:
                  - message
                  - object
                  - reason
                  type: object
                maxItems: 10
                type: array
            type: object
        required:
        - spec
        title: RegistryCredential
        type: object
    served: true
    storage: true
    subresources:
      status: {}
