apiVersion: v2
name: regcred
description: A Kubernetes operator that keeps every pod able to pull from private registries
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.29.0-0"
keywords: [gitlab, registry, imagepullsecrets]
