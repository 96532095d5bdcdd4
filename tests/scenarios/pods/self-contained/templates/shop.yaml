apiVersion: v1
kind: Secret
metadata:
  name: gitlab-api
stringData:
  token: {{ .Values.apiToken }}
---
apiVersion: regcred.dev/v1
kind: RegistryCredential
metadata:
  name: gitlab
spec:
  source:
    gitlab:
      url: {{ .Values.url }}
      project: {{ .Values.project }}
      apiTokenSecretRef: {name: gitlab-api}
{{- range .Values.nodes }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ . }}
spec:
  selector:
    matchLabels:
      app: {{ . }}
  template:
    metadata:
      labels:
        app: {{ . }}
    spec:
      nodeName: {{ . }}
      terminationGracePeriodSeconds: 0
      containers:
        - name: main
          image: {{ $.Values.image }}
{{- end }}
