{{- if .Values.networkPolicy.enabled }}
# Transfers and collectives have no authentication, so only the release's own pods may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "splitserve.metadata" (dict "root" . "component" "private") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "splitserve.releaseSelector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "splitserve.releaseSelector" . | nindent 14 }}
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: NotIn, values: [gateway]}
    {{- with .Values.networkPolicy.monitoring }}
    - from: {{ toJson . }}
      ports: [{port: metrics}]
    {{- end }}
{{- if .Values.cluster.enabled }}
{{- $router := dict "root" . "component" "router" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "splitserve.metadata" $router | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "splitserve.selector" $router | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "splitserve.fleetSelector" (dict "root" . "component" "gateway") | nindent 14 }}
        {{- range .Values.networkPolicy.grpcClients }}
        - {{ toJson . }}
        {{- end }}
      ports: [{port: grpc}]
{{- end }}
{{- if .Values.gateway.enabled }}
{{- $gateway := dict "root" . "component" "gateway" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "splitserve.metadata" $gateway | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "splitserve.selector" $gateway | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
{{- end }}
{{- end }}
