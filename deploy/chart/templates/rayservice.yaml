{{- if not .Values.batch.input }}
{{- $nodes := 0 }}
{{- range .Values.workers }}{{ $nodes = add $nodes .replicas }}{{ end }}
{{- $args := dict "models" .Values.models "nodes" $nodes "api_server_count" .Values.ingressReplicas "state_dir" "/state" "ingress_labels" (dict "polystage/role" "ingress") }}
{{- with .Values.allowedOrigins }}{{ $_ := set $args "allowed_origins" . }}{{ end }}
{{- if .Values.noApiKey }}{{ $_ := set $args "no_api_key" true }}{{ end }}
{{- $cluster := include "polystage.cluster" . }}
{{- $before := dig "metadata" "annotations" "polystage/cluster" "" (lookup "ray.io/v1" "RayService" .Release.Namespace .Release.Name) }}
{{- if and $before (ne $before (sha256sum $cluster)) (eq .Values.upgradeStrategy "None") }}
{{- fail "This changes the pods, which KubeRay would ignore. Uninstall and install, which keeps the volumes, or set upgradeStrategy=NewCluster." }}
{{- end }}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ .Release.Name | quote }}
  labels:
    {{- include "polystage.labels" . | nindent 4 }}
  annotations:
    polystage/cluster: {{ sha256sum $cluster | quote }}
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
    {{- $cluster | nindent 4 }}
{{- end }}
