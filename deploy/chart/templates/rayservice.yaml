{{- if not .Values.batch.input }}
{{- $nodes := 0 }}
{{- range .Values.workers }}{{ $nodes = add $nodes .replicas }}{{ end }}
{{- $args := dict "models" .Values.models "nodes" $nodes "state_dir" "/state" "ingress_labels" (dict "polystage/role" "ingress") }}
{{- with .Values.allowedOrigins }}{{ $_ := set $args "allowed_origins" . }}{{ end }}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ .Release.Name | quote }}
  labels:
    {{- include "polystage.labels" . | nindent 4 }}
spec:
  upgradeStrategy: {type: {{ .Values.upgradeStrategy | quote }}}
  serveConfigV2: |
    applications:
      - name: polystage
        route_prefix: /
        import_path: polystage:application
        args:
          {{- toYaml $args | nindent 10 }}
  rayClusterConfig:
    {{- include "polystage.cluster" . | nindent 4 }}
{{- end }}
