apiVersion: v2
name: app
description: A ServiceAccount and a pod, as most charts render them
version: 1.0.0
