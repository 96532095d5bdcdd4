{{- $annotations := deepCopy (.Values.podAnnotations | default dict) }}
{{- with .Values.caBundle }}
{{- /* The file is read at start, so a new bundle needs new pods. */}}
{{- $_ := set $annotations "checksum/ca-bundle" (sha256sum .) }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: regcred
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "regcred.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate:
      maxSurge: 1
      {{- /* On the node's network, a new pod may have to wait for an old one's ports. */}}
      maxUnavailable: {{ if .Values.hostNetwork }}1{{ else }}0{{ end }}
  selector:
    matchLabels:
      {{- include "regcred.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "regcred.labels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with $annotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: regcred
      priorityClassName: {{ .Values.priorityClassName | default "regcred" | quote }}
      # A stop takes seconds, unless a rotation of an API token has to be seen through.
      terminationGracePeriodSeconds: 90
      # Service links would set REGCRED_* variables, which the operator reads as flags.
      enableServiceLinks: false
      # The image names the user, so that OpenShift can pick another.
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "regcred.selector" . | nindent 14 }}
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      {{- if not .Values.dnsPolicy }}
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- end }}
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "hostAliases" "dnsPolicy" "dnsConfig" }}
      {{- with get $.Values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: regcred
          image: {{ include "regcred.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - run
            - --http-addr={{ .Values.bindAddress }}:{{ include "regcred.httpPort" $ }}
            {{- if .Values.webhook.enabled }}
            - --webhook-addr={{ .Values.bindAddress }}:{{ include "regcred.webhookPort" $ }}
            {{- end }}
            - --concurrency={{ .Values.concurrency }}
            - --log-format={{ .Values.log.format }}
            {{- range $key, $value := .Values.commonLabels }}
            - {{ printf "--labels=%s=%s" $key $value | quote }}
            {{- end }}
            {{- with .Values.protectedNamespaces }}
            - {{ printf "--protected-namespaces=%s" (join "," .) | quote }}
            {{- end }}
            {{- with (.Values.rights).secretNames }}
            - {{ printf "--secret-names=%s" (join "," .) | quote }}
            {{- end }}
            {{- with .Values.allowedHosts }}
            - {{ printf "--allowed-hosts=%s" (join "," .) | quote }}
            {{- end }}
            {{- if .Values.allowHttp }}
            - --allow-http
            {{- end }}
            {{- with .Values.clusterId }}
            - {{ printf "--cluster-id=%s" . | quote }}
            {{- end }}
            {{- if .Values.caBundle }}
            - --ca-file=/etc/regcred/ca.crt
            {{- end }}
          env:
            - name: REGCRED_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            - name: RUST_LOG
              value: {{ .Values.log.level | quote }}
            {{- with .Values.proxy.url }}
            - name: HTTPS_PROXY
              value: {{ quote . }}
            - name: HTTP_PROXY
              value: {{ quote . }}
            {{- end }}
            {{- with .Values.proxy.noProxy }}
            - name: NO_PROXY
              value: {{ join "," . | quote }}
            {{- end }}
          ports:
            - name: http
              containerPort: {{ include "regcred.httpPort" $ }}
            {{- if .Values.webhook.enabled }}
            - name: webhook
              containerPort: {{ include "regcred.webhookPort" $ }}
            {{- end }}
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
      {{- if .Values.caBundle }}
          volumeMounts:
            - name: ca
              mountPath: /etc/regcred
              readOnly: true
      volumes:
        - name: ca
          configMap:
            name: regcred-ca
      {{- end }}
