# Series about a resource come from whichever replica leads. "max by" drops the pod's
# labels, so that a change of leader neither resolves an alert nor restarts its wait.
groups:
  - name: regcred
    interval: 30s
    rules:
      - alert: RegcredOperatorAbsent
        expr: absent(regcred_leader == 1)
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: No regcred replica leads, so no token is renewed.
          description: Pulls fail once the current tokens expire.
          runbook: docs/reference/monitoring.md#regcredoperatorabsent

      # A short-lived token is always near its end; it is in danger once its successor is late.
      # A resource's own series are the earliest of its sources', so each of several is judged by itself.
      - alert: RegcredCredentialExpiring
        expr: |
          max by (kind, resource_namespace, resource_name) (regcred_credential_expiry_timestamp_seconds) - time() < 3600
          unless
          time() - max by (kind, resource_namespace, resource_name) (regcred_credential_next_rotation_timestamp_seconds) < 60
          unless on (kind, resource_namespace, resource_name)
          regcred_source_ready
          or
          max by (kind, resource_namespace, resource_name, source) (regcred_source_expiry_timestamp_seconds) - time() < 3600
          unless
          time() - max by (kind, resource_namespace, resource_name, source) (regcred_source_next_rotation_timestamp_seconds) < 60
        labels:
          severity: critical
        annotations:
          summary: A token is about to expire and has not been renewed.
          description: >-
            The token of {{ with $labels.source }}source {{ . }} of {{ end }}{{ $labels.kind }} {{ $labels.resource_namespace }}/{{ $labels.resource_name }}
            {{ if gt $value 0.0 }}expires in {{ $value | humanizeDuration }}{{ else }}has expired{{ end }}.
          runbook: docs/reference/monitoring.md#regcredcredentialexpiring

      - alert: RegcredRotationOverdue
        expr: |
          time() - max by (kind, resource_namespace, resource_name) (regcred_credential_next_rotation_timestamp_seconds) > 900
          unless
          max by (kind, resource_namespace, resource_name) (regcred_suspended) == 1
        labels:
          severity: warning
        annotations:
          summary: A token could not be renewed.
          description: >-
            The rotation of {{ $labels.kind }} {{ $labels.resource_namespace }}/{{ $labels.resource_name }}
            is {{ $value | humanizeDuration }} late.
          runbook: docs/reference/monitoring.md#regcredrotationoverdue

      # A token has one warning however many resources use it, and none while it renews itself.
      - alert: RegcredApiTokenExpiring
        expr: |
          max by (kind, resource_namespace, resource_name, secret) (regcred_api_token_warning)
          * on (kind, resource_namespace, resource_name) group_left ()
          (max by (kind, resource_namespace, resource_name) (regcred_api_token_expiry_timestamp_seconds) - time() < 14 * 86400)
        labels:
          severity: warning
        annotations:
          summary: An API token has less than 14 days left.
          description: >-
            The API token in Secret {{ $labels.secret }}
            {{ if gt $value 0.0 }}expires in {{ $value | humanizeDuration }}{{ else }}has expired{{ end }}.
          runbook: docs/reference/monitoring.md#regcredapitokenexpiring

      - alert: RegcredApiTokenLost
        expr: |
          max by (kind, resource_namespace, resource_name, secret, reason) (regcred_api_token_warning{reason=~"ApiTokenLost|WriteFailed"})
        labels:
          severity: critical
        annotations:
          summary: A rotated GitLab API token is not in its Secret.
          description: Secret {{ $labels.secret }} holds no API token that works ({{ $labels.reason }}).
          runbook: docs/reference/monitoring.md#regcredapitokenlost

      - alert: RegcredSelfRotationRefused
        expr: |
          max by (kind, resource_namespace, resource_name, secret) (regcred_api_token_warning{reason="SelfRotationRefused"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A GitLab API token that should renew itself does not.
          description: The API token in Secret {{ $labels.secret }} is not rotated; ApiTokenFresh says why.
          runbook: docs/reference/monitoring.md#regcredselfrotationrefused

      - alert: RegcredDeliveryFailing
        expr: |
          max by (kind, resource_namespace, resource_name) (regcred_targets - regcred_targets_synced) > 0
          unless
          max by (kind, resource_namespace, resource_name) (regcred_suspended) == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: Some namespaces do not hold the current credential.
          description: >-
            {{ $labels.kind }} {{ $labels.resource_namespace }}/{{ $labels.resource_name }}
            is not delivered to {{ $value }} of its namespaces.
          runbook: docs/reference/monitoring.md#regcreddeliveryfailing

      - alert: RegcredInjectionMissed
        expr: max by (kind, resource_namespace, resource_name) (regcred_pods_injection_missed) > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: Pods were created without their pull Secret and cannot start.
          description: >-
            The webhook missed {{ $value }} of the pods that need
            {{ $labels.kind }} {{ $labels.resource_namespace }}/{{ $labels.resource_name }}.
          runbook: docs/reference/monitoring.md#regcredinjectionmissed

      - alert: RegcredNotReady
        expr: |
          max by (kind, resource_namespace, resource_name) (regcred_ready) == 0
          unless
          max by (kind, resource_namespace, resource_name) (regcred_suspended) == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A resource has not been Ready for ten minutes.
          description: >-
            {{ $labels.kind }} {{ with $labels.resource_namespace }}{{ . }}/{{ end }}{{ $labels.resource_name }}
            is not Ready; its conditions say why.
          runbook: docs/reference/monitoring.md#regcrednotready

      - alert: RegcredRevocationsFailing
        expr: sum by (kind) (increase(regcred_revocations_total{outcome="failure"}[15m])) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: Replaced tokens are not being deleted.
          description: GitLab refuses to delete tokens of a {{ $labels.kind }}; they work until they expire.
          runbook: docs/reference/monitoring.md#regcredrevocationsfailing
