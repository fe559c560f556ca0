{{- define "splitserve.routerArgs" -}}
- --grpc-port=50051
- --cluster-name={{ .Release.Name }}
- --redis-namespace={{ .Release.Namespace }}/{{ .Release.Name }}
{{- if .Values.redis.enabled }}
- --redis=redis://{{ .Release.Name }}-redis:6379
{{- end }}
{{- range .Values.servedModelNames }}
- {{ printf "--served-model-name=%s" . | quote }}
{{- end }}
{{- include "splitserve.targetArgs" . }}
{{- end }}

{{- if .Values.cluster.enabled }}
{{- $router := dict "root" . "component" "router" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "splitserve.metadata" $router | nindent 2 }}
  annotations:
    splitserve.io/weights: {{ include "splitserve.weights" . | quote }}
spec:
  replicas: {{ .Values.router.replicas }}
  # A router is ready only once a worker has loaded the model.
  progressDeadlineSeconds: {{ add .Values.workers.loadTimeoutSeconds 600 }}
  {{- if not (or .Values.redis.enabled .Values.secrets.redisUrl.name) }}
  # Workers stay with the old router, so without Redis a new one would never become ready.
  strategy: {type: Recreate}
  {{- end }}
  selector:
    matchLabels:
      {{- include "splitserve.selector" $router | nindent 6 }}
  template:
    {{- $args := include "splitserve.routerArgs" . }}
    {{- $env := include "splitserve.secretVariable" (list "SPLITSERVE_REDIS" .Values.secrets.redisUrl) }}
    {{- $port := dict "name" "grpc" "containerPort" 50051 }}
    {{- include "splitserve.frontPod" (merge (dict "args" $args "env" $env "port" $port "preStopSeconds" 0) $router) | nindent 4 }}
---
# Workers must reach a router before it is ready, since that takes a worker.
apiVersion: v1
kind: Service
metadata:
  {{- include "splitserve.metadata" $router | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "splitserve.selector" $router | nindent 4 }}
  ports:
    - {name: grpc, port: 50051}
{{- end }}
