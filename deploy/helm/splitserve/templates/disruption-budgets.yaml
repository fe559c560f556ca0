{{- if .Values.disruptionBudgets.enabled }}
{{- $components := include "splitserve.roles" . | splitList " " | compact }}
{{- if .Values.cluster.enabled }}
{{- $components = append $components "router" }}
{{- end }}
{{- if .Values.gateway.enabled }}
{{- $components = append $components "gateway" }}
{{- end }}
{{- range $components }}
{{- $component := dict "root" $ "component" . }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "splitserve.metadata" $component | nindent 2 }}
spec:
  maxUnavailable: 1
  # A pod that is loading, or whose worker has lost another pod, need not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "splitserve.selector" $component | nindent 6 }}
{{- end }}
{{- end }}
