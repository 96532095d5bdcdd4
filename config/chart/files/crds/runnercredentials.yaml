---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: runnercredentials.regcred.dev
spec:
  group: regcred.dev
  names:
    kind: RunnerCredential
    plural: runnercredentials
    singular: runnercredential
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.runnerId
      name: Runner
      type: integer
    - jsonPath: .status.chartValues.runners.secret
      name: Secret
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        description: >-
          A GitLab runner whose token is kept in a Secret, in the shape that the
          gitlab-runner chart mounts.
        properties:
          spec:
            description: The desired runner and its Secret.
            properties:
              caBundleRef:
                description: Certificates to trust, besides the system's, when calling GitLab.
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
                description: >-
                  What deleting the resource does. Delete removes the runner and the Secret.
                  Retain keeps both.
                enum:
                - Delete
                - Retain
                type: string
              gitlab:
                description: "Where the runner is created: exactly one of project, group and instance."
                properties:
                  apiTokenSecretRef:
                    description: |-
                      The Secret that holds a GitLab API token with the api scope, or with read_api, create_runner and
                      manage_runner.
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
                  group:
                    description: "The group that the runner serves: a path, a URL or an id. Needs the Owner role."
                    maxLength: 1024
                    minLength: 1
                    minimum: 1.0
                    nullable: true
                    x-kubernetes-int-or-string: true
                  instance:
                    default: false
                    description: Serve the whole GitLab instance. Needs an administrator.
                    type: boolean
                  project:
                    description: "The project that the runner serves: a path, a URL or an id. Needs the Maintainer role."
                    maxLength: 1024
                    minLength: 1
                    minimum: 1.0
                    nullable: true
                    x-kubernetes-int-or-string: true
                  url:
                    default: https://gitlab.com
                    description: GitLab's address. It may have a port and a path.
                    maxLength: 512
                    minLength: 1
                    type: string
                required:
                - apiTokenSecretRef
                type: object
                x-kubernetes-validations:
                - message: "set exactly one of project, group and instance: true"
                  rule: "[has(self.project), has(self.group), self.instance].exists_one(given, given)"
              runner:
                description: The runner's settings in GitLab.
                properties:
                  description:
                    description: Shown in GitLab, followed by a mark by which regcred knows its runner.
                    maxLength: 128
                    type: string
                  locked:
                    default: false
                    description: Keep a project's runner from being assigned to other projects.
                    type: boolean
                  protected:
                    default: false
                    description: Take jobs only from protected branches and tags.
                    type: boolean
                  runUntagged:
                    default: true
                    description: Also take jobs that have no tags.
                    type: boolean
                  tags:
                    description: The tags of the jobs that the runner takes.
                    items:
                      maxLength: 255
                      pattern: "[^,\\s]"
                      type: string
                    maxItems: 50
                    type: array
                type: object
                x-kubernetes-validations:
                - message: a runner without tags would take no job; add tags, or leave runUntagged true
                  rule: self.runUntagged || (has(self.tags) && size(self.tags) > 0)
              secretName:
                description: "The Secret for the runner's token. Default: the resource's name."
                maxLength: 253
                nullable: true
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                type: string
              secretNamespace:
                description: "That Secret's namespace, for a resource in the operator's namespace. Default: the resource's own."
                maxLength: 63
                nullable: true
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                type: string
            required:
            - gitlab
            type: object
            x-kubernetes-validations:
            - message: secretNamespace cannot be changed; make another RunnerCredential
              rule: >-
                has(self.secretNamespace) == has(oldSelf.secretNamespace) &&
                (!has(self.secretNamespace) || self.secretNamespace == oldSelf.secretNamespace)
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
              chartValues:
                description: The values to give the gitlab-runner chart.
                nullable: true
                properties:
                  gitlabUrl:
                    description: The GitLab that knows the token.
                    type: string
                  runners:
                    description: The chart's section of that name.
                    properties:
                      secret:
                        description: The Secret that holds the token.
                        type: string
                    required:
                    - secret
                    type: object
                required:
                - gitlabUrl
                - runners
                type: object
              conditions:
                description: Ready, Issued, Delivered, ApiTokenFresh, Reconciling and Stalled.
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
                description: When the runner's token expires, if GitLab is set to make it expire.
                format: date-time
                nullable: true
                type: string
              locations:
                description: >-
                  Where the resource may have a runner. There is more than one only while the
                  runner is being moved.
                items:
                  description: A project, a group or, with neither, a whole instance.
                  properties:
                    group:
                      description: The group's id.
                      format: int64
                      nullable: true
                      type: integer
                    project:
                      description: The project's id.
                      format: int64
                      nullable: true
                      type: integer
                    url:
                      description: GitLab's address.
                      type: string
                  required:
                  - url
                  type: object
                type: array
              observedGeneration:
                description: The generation of the spec that this status describes.
                format: int64
                nullable: true
                type: integer
              runnerId:
                description: The id in GitLab of the runner whose token is in the Secret.
                format: int64
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: RunnerCredential
        type: object
    served: true
    storage: true
    subresources:
      status: {}
