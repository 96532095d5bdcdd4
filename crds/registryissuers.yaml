---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: registryissuers.regcred.dev
spec:
  group: regcred.dev
  names:
    kind: RegistryIssuer
    plural: registryissuers
    singular: registryissuer
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.resources
      name: Resources
      type: integer
    - jsonPath: .status.apiTokenExpiresAt
      name: API token expires
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        description: >-
          A GitLab API token that namespaces may use, within their grants, without
          holding it.
        properties:
          spec:
            description: >-
              The API token, and who may have tokens minted with it. All references are to
              the operator's namespace.
            properties:
              caBundleRef:
                description: |-
                  Certificates to trust, besides the system's, when calling GitLab. They also serve for the registry, in
                  a source that has no caBundleRef of its own.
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
              gitlab:
                description: The GitLab that tokens are minted in.
                properties:
                  apiTokenSecretRef:
                    description: The Secret that holds a GitLab API token with the api scope.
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
                  url:
                    default: https://gitlab.com
                    description: GitLab's address. It may have a port and a path.
                    maxLength: 512
                    minLength: 1
                    type: string
                required:
                - apiTokenSecretRef
                type: object
              grants:
                description: |-
                  Which namespaces may ask for what. The operator's own may ask for anything. Tokens that no grant covers
                  any longer are revoked at once.
                items:
                  properties:
                    deliver:
                      description: >-
                        Give each of the namespaces a pull Secret for the paths, so that none needs a
                        resource of its own.
                      nullable: true
                      properties:
                        onDemand:
                          description: Deliver only to those of the namespaces where a pod needs the Secret.
                          nullable: true
                          properties:
                            enabled:
                              description: >-
                                A namespace gets the Secret when it has an unfinished pod with an image from
                                these paths.
                              type: boolean
                            releaseAfter:
                              description: "The Secret and its references go when no pod has needed them for this long. Default: 1h."
                              maxLength: 32
                              nullable: true
                              type: string
                              x-kubernetes-validations:
                              - message: must be a duration such as 90s, 15m or 24h; there is no unit for days
                                rule: self.matches('^(0|([0-9]{1,9}([.][0-9]{1,9})?(ms|s|m|h))+)$')
                          required:
                          - enabled
                          type: object
                          x-kubernetes-validations:
                          - message: releaseAfter must be at least 10s and at most 8760h
                            rule: "!has(self.releaseAfter) || (duration(self.releaseAfter) >= duration('10s') && duration(self.releaseAfter) <= duration('8760h'))"
                        secretName:
                          description: The pull Secret's name.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                          type: string
                      required:
                      - secretName
                      type: object
                    namespaces:
                      description: The namespaces whose resources get this grant.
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
                    paths:
                      description: |-
                        Projects or groups, each with all that is below it. $(namespace) and $(label:KEY) stand for the asking
                        namespace's name and its label.
                      items:
                        maxLength: 512
                        pattern: >-
                          ^([-_.+A-Za-z0-9]|\$\((namespace|label:[-_./A-Za-z0-9]+)\))+(/([-_.+A-Za-z0-9]|\$\((namespace|label:[-_./A-Za-z0-9]+)\))+)*$
                        type: string
                      maxItems: 64
                      minItems: 1
                      type: array
                    scopes:
                      description: "The scopes that a token may have. Default: read_registry."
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
                  required:
                  - namespaces
                  - paths
                  type: object
                  x-kubernetes-validations:
                  - message: "namespaces needs names or a selector; use selector: {} for all"
                    rule: has(self.namespaces.names) || has(self.namespaces.selector)
                  - message: >-
                      a grant that delivers may have at most 32 paths; name a group in place of its
                      projects
                    rule: "!has(self.deliver) || size(self.paths) <= 32"
                  - message: a grant that delivers needs the scope read_registry
                    rule: "!has(self.deliver) || !has(self.scopes) || 'read_registry' in self.scopes"
                maxItems: 32
                type: array
              maxLifetime:
                default: 24h
                description: >-
                  The longest lifetime that a source may ask for. A source that sets none gets
                  this, up to 24h.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: must be a duration such as 90s, 15m or 24h; there is no unit for days
                  rule: self.matches('^(0|([0-9]{1,9}([.][0-9]{1,9})?(ms|s|m|h))+)$')
            required:
            - gitlab
            type: object
            x-kubernetes-validations:
            - message: maxLifetime must be at least 10s and at most 8760h
              rule: >-
                duration(self.maxLifetime) >= duration('10s') && duration(self.maxLifetime) <=
                duration('8760h')
          status:
            default:
              observedGeneration: -1
            description: What the operator last saw.
            nullable: true
            properties:
              apiTokenExpiresAt:
                description: When the API token expires.
                format: date-time
                nullable: true
                type: string
              conditions:
                description: Ready, Delivered, ApiTokenFresh, Reconciling and Stalled.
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
              observedGeneration:
                description: The generation of the spec that this status describes.
                format: int64
                nullable: true
                type: integer
              problems:
                description: Up to ten paths or namespaces that its grants cannot deliver.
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
              resources:
                description: How many RegistryCredentials name this issuer.
                format: int64
                nullable: true
                type: integer
              warnings:
                description: Up to ten of the warnings that its resources have about it.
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
        title: RegistryIssuer
        type: object
    served: true
    storage: true
    subresources:
      status: {}
