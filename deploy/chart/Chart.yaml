apiVersion: v2
name: polystage
description: Models served, or a batch run, by polystage on KubeRay
type: application
version: 0.1.0
appVersion: 0.1.0
