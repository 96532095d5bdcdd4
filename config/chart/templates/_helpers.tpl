{{/* A cluster has one regcred, so names do not depend on the release. */}}

{{- define "regcred.selector" -}}
app.kubernetes.io/name: regcred
{{- end }}

{{- define "regcred.labels" -}}
{{ include "regcred.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- range $key, $value := omit (.Values.commonLabels | default dict) "app.kubernetes.io/name" "app.kubernetes.io/version" }}
{{ $key }}: {{ $value | quote }}
{{- end }}
{{- end }}

{{- define "regcred.monitoringLabels" -}}
{{ merge (include "regcred.labels" . | fromYaml) .Values.monitoring.labels | toYaml }}
{{- end }}

{{/* `helm upgrade --reuse-values` leaves out the values that the installed chart did not have. */}}
{{- define "regcred.httpPort" -}}
{{ .Values.httpPort | default 8080 }}
{{- end }}

{{- define "regcred.webhookPort" -}}
{{- $port := .Values.webhook.port | default 9443 | toString }}
{{- if eq $port (include "regcred.httpPort" .) }}
{{- fail (printf "webhook.port and httpPort are both %s; give each its own" $port) }}
{{- end }}
{{- $port }}
{{- end }}

{{- define "regcred.image" -}}
{{- $image := .Values.image }}
{{- $repository := required "set image.repository to where you pushed the image; docs/tasks/install.md shows how to build it" (trim $image.repository) }}
{{- if regexMatch "://|@|:[^/]*$" $repository }}
{{- fail (printf "image.repository is %q; give it without a scheme, and put a tag in image.tag and a digest in image.digest" $repository) }}
{{- end }}
{{- /* Helm reads a number in a values file as a float, and would print 2.0260101e+07. */}}
{{- $tag := kindIs "float64" $image.tag | ternary (int64 $image.tag) $image.tag | toString }}
{{- $repository }}:{{ $tag | default .Chart.AppVersion }}{{ with $image.digest }}@{{ . }}{{ end }}
{{- end }}
