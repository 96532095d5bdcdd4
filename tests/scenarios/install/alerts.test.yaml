# For promtool, whose clock starts at 0: a timestamp of 900 is the fifteenth minute.
rule_files: [../../../config/chart/files/alerts.yaml]
evaluation_interval: 30s

tests:
  - name: a healthy default rotation fires nothing
    interval: 1m
    input_series:
      - {series: 'regcred_leader{pod="a"}', values: 1x40}
      - {series: 'regcred_leader{pod="b"}', values: 0x40}
      - series: &expiry regcred_credential_expiry_timestamp_seconds{kind="RegistryCredential",resource_namespace="shop",resource_name="gitlab"}
        values: 900x10 1500x9 2100x9 2700x9
      - series: &next regcred_credential_next_rotation_timestamp_seconds{kind="RegistryCredential",resource_namespace="shop",resource_name="gitlab"}
        values: 610x10 1210x9 1810x9 2410x9
      - series: &ready regcred_ready{kind="RegistryCredential",resource_namespace="shop",resource_name="gitlab"}
        values: 1x40
      - series: &suspended regcred_suspended{kind="RegistryCredential",resource_namespace="shop",resource_name="gitlab"}
        values: 0x40
      - series: &targets regcred_targets{kind="RegistryCredential",resource_namespace="shop",resource_name="gitlab"}
        values: 3x40
      - series: &synced regcred_targets_synced{kind="RegistryCredential",resource_namespace="shop",resource_name="gitlab"}
        values: 3x9 2 3x29
      - series: &missed regcred_pods_injection_missed{kind="RegistryCredential",resource_namespace="shop",resource_name="gitlab"}
        values: 0x9 1 0x29
      - series: &failed regcred_revocations_total{kind="RegistryCredential",outcome="failure"}
        values: 0x2 1x37
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[40m])', eval_time: 40m, exp_samples: []}

  - name: no leader, then no replica
    interval: 1m
    input_series:
      - {series: 'regcred_leader{pod="a"}', values: 1 1 0 0 0 1 1 stale}
      - {series: 'regcred_leader{pod="b"}', values: 0 0 0 0 0 0 0 stale}
    alert_rule_test:
      - {alertname: RegcredOperatorAbsent, eval_time: 2m, exp_alerts: []}
      - alertname: RegcredOperatorAbsent
        eval_time: 3m
        exp_alerts: &absent
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No regcred replica leads, so no token is renewed.
              description: Pulls fail once the current tokens expire.
              runbook: docs/reference/monitoring.md#regcredoperatorabsent
      - {alertname: RegcredOperatorAbsent, eval_time: 6m, exp_alerts: []}
      - {alertname: RegcredOperatorAbsent, eval_time: 8m, exp_alerts: *absent}

  - name: a default token that is not renewed pages with four minutes left
    interval: 1m
    input_series:
      - {series: *expiry, values: 900x20}
      - {series: *next, values: 600x20}
    alert_rule_test:
      - {alertname: RegcredCredentialExpiring, eval_time: 10m30s, exp_alerts: []}
      - alertname: RegcredCredentialExpiring
        eval_time: 11m
        exp_alerts:
          - exp_labels: &critical {severity: critical, kind: RegistryCredential, resource_namespace: shop, resource_name: gitlab}
            exp_annotations:
              summary: A token is about to expire and has not been renewed.
              description: The token of RegistryCredential shop/gitlab expires in 4m 0s.
              runbook: docs/reference/monitoring.md#regcredcredentialexpiring
      - alertname: RegcredCredentialExpiring
        eval_time: 16m
        exp_alerts:
          - exp_labels: *critical
            exp_annotations:
              summary: A token is about to expire and has not been renewed.
              description: The token of RegistryCredential shop/gitlab has expired.
              runbook: docs/reference/monitoring.md#regcredcredentialexpiring

  - name: a three-hour token warns first, and pages in its last hour
    interval: 1m
    input_series:
      - {series: *expiry, values: 10800x130}
      - {series: *next, values: 600x130}
      - {series: *suspended, values: 0x130}
    alert_rule_test:
      - {alertname: RegcredRotationOverdue, eval_time: 25m, exp_alerts: []}
      - alertname: RegcredRotationOverdue
        eval_time: 26m
        exp_alerts:
          - exp_labels: &warning {severity: warning, kind: RegistryCredential, resource_namespace: shop, resource_name: gitlab}
            exp_annotations:
              summary: A token could not be renewed.
              description: The rotation of RegistryCredential shop/gitlab is 16m 0s late.
              runbook: docs/reference/monitoring.md#regcredrotationoverdue
    promql_expr_test:
      - {expr: 'count(ALERTS{alertname="RegcredCredentialExpiring"})', eval_time: 119m, exp_samples: []}
      - {expr: 'count(ALERTS{alertname="RegcredCredentialExpiring"})', eval_time: 121m, exp_samples: [{value: 1}]}

  - name: a suspended resource is quiet, but for its token running out
    interval: 1m
    input_series:
      - {series: regcred_leader, values: 1x40}
      - {series: *expiry, values: 900x40}
      - {series: *next, values: 600x40}
      - {series: *suspended, values: 1x40}
      - {series: *ready, values: 0x40}
      - {series: *targets, values: 3x40}
      - {series: *synced, values: 0x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS)
        eval_time: 40m
        exp_samples: [{labels: '{alertname="RegcredCredentialExpiring"}', value: 1}]

  - name: a shared API token enters its last 14 days, beside one that renews itself
    interval: 1m
    input_series:
      - series: regcred_api_token_expiry_timestamp_seconds{kind="RunnerCredential",resource_namespace="ci",resource_name="runner"}
        values: 1209720x5
      - series: regcred_api_token_expiry_timestamp_seconds{kind="RunnerCredential",resource_namespace="ci",resource_name="second"}
        values: 1209720x5
      - series: regcred_api_token_warning{kind="RunnerCredential",resource_namespace="ci",resource_name="runner",secret="ci/api",reason="ExpiringSoon"}
        values: _x2 1x3
      - series: regcred_api_token_expiry_timestamp_seconds{kind="RunnerCredential",resource_namespace="ci",resource_name="rotated"}
        values: 259200x5
    alert_rule_test:
      - {alertname: RegcredApiTokenExpiring, eval_time: 2m, exp_alerts: []}
      - alertname: RegcredApiTokenExpiring
        eval_time: 3m
        exp_alerts:
          - exp_labels: &token {severity: warning, kind: RunnerCredential, resource_namespace: ci, resource_name: runner, secret: ci/api}
            exp_annotations:
              summary: An API token has less than 14 days left.
              description: The API token in Secret ci/api expires in 13d 23h 59m 0s.
              runbook: docs/reference/monitoring.md#regcredapitokenexpiring

  - name: an API token is not rotated, and when it is, the reply is lost
    interval: 1m
    input_series:
      - series: regcred_api_token_warning{kind="RunnerCredential",resource_namespace="ci",resource_name="runner",secret="ci/api",reason="SelfRotationRefused"}
        values: 1x11 stale
      - series: regcred_api_token_warning{kind="RunnerCredential",resource_namespace="ci",resource_name="runner",secret="ci/api",reason="ApiTokenLost"}
        values: _x12 1x2
    alert_rule_test:
      - {alertname: RegcredSelfRotationRefused, eval_time: 9m, exp_alerts: []}
      - alertname: RegcredSelfRotationRefused
        eval_time: 11m
        exp_alerts:
          - exp_labels: *token
            exp_annotations:
              summary: A GitLab API token that should renew itself does not.
              description: The API token in Secret ci/api is not rotated; ApiTokenFresh says why.
              runbook: docs/reference/monitoring.md#regcredselfrotationrefused
      - {alertname: RegcredApiTokenLost, eval_time: 11m, exp_alerts: []}
      - alertname: RegcredApiTokenLost
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, kind: RunnerCredential, resource_namespace: ci, resource_name: runner, secret: ci/api, reason: ApiTokenLost}
            exp_annotations:
              summary: A rotated GitLab API token is not in its Secret.
              description: Secret ci/api holds no API token that works (ApiTokenLost).
              runbook: docs/reference/monitoring.md#regcredapitokenlost

  - name: a runner stays not Ready while the leader changes
    interval: 1m
    input_series:
      - series: regcred_ready{pod="a",kind="RunnerCredential",resource_namespace="ci",resource_name="runner"}
        values: 0x5 stale
      - series: regcred_ready{pod="b",kind="RunnerCredential",resource_namespace="ci",resource_name="runner"}
        values: _x6 0x6
    alert_rule_test:
      - {alertname: RegcredNotReady, eval_time: 9m, exp_alerts: []}
      - alertname: RegcredNotReady
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, kind: RunnerCredential, resource_namespace: ci, resource_name: runner}
            exp_annotations:
              summary: A resource has not been Ready for ten minutes.
              description: RunnerCredential ci/runner is not Ready; its conditions say why.
              runbook: docs/reference/monitoring.md#regcrednotready

  - name: namespaces and pods are left out
    interval: 1m
    input_series:
      - {series: *targets, values: 5x10}
      - {series: *synced, values: 5 3x9}
      - {series: *missed, values: 0 4x9}
    alert_rule_test:
      - {alertname: RegcredDeliveryFailing, eval_time: 2m, exp_alerts: []}
      - alertname: RegcredDeliveryFailing
        eval_time: 3m
        exp_alerts:
          - exp_labels: *warning
            exp_annotations:
              summary: Some namespaces do not hold the current credential.
              description: RegistryCredential shop/gitlab is not delivered to 2 of its namespaces.
              runbook: docs/reference/monitoring.md#regcreddeliveryfailing
      - {alertname: RegcredInjectionMissed, eval_time: 2m, exp_alerts: []}
      - alertname: RegcredInjectionMissed
        eval_time: 3m
        exp_alerts:
          - exp_labels: *warning
            exp_annotations:
              summary: Pods were created without their pull Secret and cannot start.
              description: The webhook missed 4 of the pods that need RegistryCredential shop/gitlab.
              runbook: docs/reference/monitoring.md#regcredinjectionmissed

  - name: a late source pages only once its own token is about to expire
    interval: 1m
    input_series:
      - {series: *expiry, values: 900+60x20}
      - {series: *next, values: 60x20}
      - series: regcred_source_ready{kind="RegistryCredential",resource_namespace="shop",resource_name="gitlab",source="late"}
        values: 1x20
      - series: regcred_source_expiry_timestamp_seconds{kind="RegistryCredential",resource_namespace="shop",resource_name="gitlab",source="late"}
        values: 4200x20
      - series: regcred_source_next_rotation_timestamp_seconds{kind="RegistryCredential",resource_namespace="shop",resource_name="gitlab",source="late"}
        values: 60x20
      - series: regcred_source_expiry_timestamp_seconds{kind="RegistryCredential",resource_namespace="shop",resource_name="gitlab",source="short"}
        values: 900+60x20
      - series: regcred_source_next_rotation_timestamp_seconds{kind="RegistryCredential",resource_namespace="shop",resource_name="gitlab",source="short"}
        values: 600+60x20
    alert_rule_test:
      - {alertname: RegcredCredentialExpiring, eval_time: 9m, exp_alerts: []}
      - alertname: RegcredCredentialExpiring
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, kind: RegistryCredential, resource_namespace: shop, resource_name: gitlab, source: late}
            exp_annotations:
              summary: A token is about to expire and has not been renewed.
              description: The token of source late of RegistryCredential shop/gitlab expires in 59m 0s.
              runbook: docs/reference/monitoring.md#regcredcredentialexpiring

  - name: an issuer stays not Ready
    interval: 1m
    input_series:
      - {series: 'regcred_ready{kind="RegistryIssuer",resource_name="company"}', values: 0x15}
    alert_rule_test:
      - alertname: RegcredNotReady
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, kind: RegistryIssuer, resource_name: company}
            exp_annotations:
              summary: A resource has not been Ready for ten minutes.
              description: RegistryIssuer company is not Ready; its conditions say why.
              runbook: docs/reference/monitoring.md#regcrednotready

  - name: revocations keep failing
    interval: 1m
    input_series:
      - {series: *failed, values: 0+1x40}
    alert_rule_test:
      - {alertname: RegcredRevocationsFailing, eval_time: 30m, exp_alerts: []}
      - alertname: RegcredRevocationsFailing
        eval_time: 32m
        exp_alerts:
          - exp_labels: {severity: warning, kind: RegistryCredential}
            exp_annotations:
              summary: Replaced tokens are not being deleted.
              description: GitLab refuses to delete tokens of a RegistryCredential; they work until they expire.
              runbook: docs/reference/monitoring.md#regcredrevocationsfailing
