{{- if not .Values.priorityClassName -}}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: regcred
  labels:
    {{- include "regcred.labels" . | nindent 4 }}
# The highest that Kubernetes allows outside its own classes, which need a quota on GKE.
value: 1000000000
description: For the regcred operator, which renews the credentials that other pods pull their images with.
{{- end }}
