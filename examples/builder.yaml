# An image builder pushes with a config.json that it mounts. The Secret is no pull Secret, so no other pod gets it.
#
# First store a GitLab token that has the api scope and the Maintainer role in the project:
#   kubectl -n ci create secret generic gitlab-api --from-file=token=./token.txt
apiVersion: regcred.dev/v1
kind: RegistryCredential
metadata:
  name: push
  namespace: ci
spec:
  source:
    gitlab:
      project: team/app
      scopes: [read_registry, write_registry]
      apiTokenSecretRef:
        name: gitlab-api
  rotation:
    interval: 1h
    overlap: 2h # longer than any build, which may read the file only when it starts
  target:
    secret:
      type: Opaque
      data:
        config.json: '{"auths": {"registry.gitlab.com": {"auth": "$(auth)"}}}'
---
apiVersion: batch/v1
kind: Job
metadata:
  name: build
  namespace: ci
spec:
  activeDeadlineSeconds: 3600
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: build
          image: moby/buildkit
          command: [buildctl, --addr=tcp://buildkitd:1234, build, --frontend=dockerfile.v0]
          args:
            - --opt=context=https://gitlab.com/team/public-app.git
            - --output=type=image,name=registry.gitlab.com/team/app,push=true
          env:
            - name: DOCKER_CONFIG
              value: /docker
          volumeMounts:
            - name: docker
              mountPath: /docker # no subPath: the kubelet never updates such a file
              readOnly: true
      volumes:
        - name: docker
          secret:
            secretName: push
