{{- if .Values.batch.input }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ printf "%s-deployment" .Release.Name | quote }}
  labels:
    {{- include "polystage.labels" . | nindent 4 }}
data:
  deployment.yaml: |
    {{- toYaml (dict "version" 2 "models" .Values.models) | nindent 4 }}
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: {{ .Release.Name | quote }}
  labels:
    {{- include "polystage.labels" . | nindent 4 }}
spec:
  {{- /* It passes through two shells, so the values' schema keeps the paths to plain characters. */}}
  entrypoint: polystage batch /etc/polystage/deployment.yaml --state-dir /state -i {{ .Values.batch.input }} -o {{ required "Give batch.output." .Values.batch.output }}
  backoffLimit: {{ .Values.batch.retries }}
  shutdownAfterJobFinishes: true
  {{- /* KubeRay's default takes the head's image, but not what the head needs in order to start. */}}
  submitterPodTemplate:
    metadata:
      labels:
        {{- include "polystage.labels" . | nindent 8 }}
        app.kubernetes.io/component: submitter
    spec:
      {{- include "polystage.scheduling" (dict "root" . "group" .Values.head) | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: ray-job-submitter
          image: {{ .Values.head.image | quote }}
          resources:
            requests: {cpu: 500m, memory: 200Mi}
            limits: {cpu: "1", memory: 1Gi}
  rayClusterSpec:
    {{- include "polystage.cluster" . | nindent 4 }}
{{- end }}
