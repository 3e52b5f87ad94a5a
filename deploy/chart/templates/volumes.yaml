{{- range $name, $volume := .Values.volumes }}
{{- if not $volume.claim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "polystage.claim" (dict "root" $ "name" $name) }}
  labels:
    {{- include "polystage.labels" $ | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ $volume.accessMode | quote }}]
  {{- with $volume.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ $volume.size | quote }}}
{{- end }}
{{- end }}
