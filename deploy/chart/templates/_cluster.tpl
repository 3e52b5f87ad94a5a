{{/* The Ray cluster, which a RayService and a RayJob describe alike. */}}
{{- define "polystage.cluster" -}}
{{- if not (and .Values.models .Values.workers) }}
{{- fail "Give models and workers. polystage plan MODEL --fleet FLEET --helm-values values.yaml writes them." }}
{{- end }}
{{- $apart := and .Values.redis.address (not .Values.batch.input) }}
{{- $store := mul .Values.sharedMemoryGiB 536870912 | quote -}}
rayVersion: {{ .Values.rayVersion | quote }}
authOptions:
  mode: token
  {{- with .Values.secrets.rayToken }}
  secretName: {{ quote . }}
  {{- end }}
{{- if $apart }}
gcsFaultToleranceOptions:
  redisAddress: {{ .Values.redis.address | quote }}
  {{- with .Values.redis.secret }}
  redisPassword:
    valueFrom: {secretKeyRef: {name: {{ quote . }}, key: password}}
  {{- end }}
{{- end }}
headGroupSpec:
  {{- /* A node that offers no CPU gets no ranks. Half of the shared memory is left for collectives. */}}
  rayStartParams: {num-cpus: "0", dashboard-host: 0.0.0.0, node-ip-address: $POD_IP, object-store-memory: {{ $store }}}
  labels: {polystage/role: {{ ternary "head" "ingress" (not (not $apart)) }}}
  template:
    {{- include "polystage.pod" (dict "root" . "group" .Values.head "vendor" dict "role" "head" "ingress" (not $apart)) | nindent 4 }}
workerGroupSpecs:
  {{- if $apart }}
  - groupName: ingress
    replicas: 1
    minReplicas: 1
    maxReplicas: 1
    rayStartParams: {num-cpus: "0", node-ip-address: $POD_IP, object-store-memory: {{ $store }}}
    labels: {polystage/role: ingress}
    template:
      {{- include "polystage.pod" (dict "root" . "group" .Values.head "vendor" dict "role" "ingress" "ingress" true) | nindent 6 }}
  {{- end }}
  {{- range $name, $group := .Values.workers }}
  {{- $vendor := get $.Values.vendors $group.vendor }}
  {{- if not $vendor }}
  {{- fail (printf "The vendor %s of %s is unknown. Use %s." $group.vendor $name (keys $.Values.vendors | sortAlpha | join ", ")) }}
  {{- end }}
  - groupName: {{ quote $name }}
    replicas: {{ $group.replicas }}
    minReplicas: {{ $group.replicas }}
    maxReplicas: {{ $group.replicas }}
    rayStartParams: {node-ip-address: $POD_IP, object-store-memory: {{ $store }}}
    {{- if and $group.cards $vendor.rayResource }}
    {{- /* KubeRay tells Ray of NVIDIA's cards only. */}}
    resources: { {{- $vendor.rayResource }}: {{ $group.cards | quote }}}
    {{- end }}
    labels: {{ merge (dict "polystage/role" "worker" "polystage/vendor" $group.vendor "polystage/card" ($group.card | default $group.vendor)) ($group.labels | default dict) | toJson }}
    template:
      {{- include "polystage.pod" (dict "root" $ "group" $group "vendor" $vendor "role" "worker") | nindent 6 }}
  {{- end }}
{{- end }}
