{{- if and .Values.noApiKey .Values.secrets.apiKey }}
{{- fail "noApiKey contradicts secrets.apiKey. Leave out one." }}
{{- end }}
{{- if not (or .Values.secrets.apiKey .Values.noApiKey .Values.batch.input) }}
{{- $name := include "polystage.apiKeySecret" . }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "polystage.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
data:
  {{- /* An upgrade keeps the key that clients have. */}}
  api-key: {{ dig "data" "api-key" (randAlphaNum 40 | b64enc) (lookup "v1" "Secret" .Release.Namespace $name) | quote }}
{{- end }}
