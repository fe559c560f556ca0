{{- if .Values.gateway.enabled }}
{{- $gateway := dict "root" . "component" "gateway" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "splitserve.metadata" $gateway | nindent 2 }}
spec:
  replicas: {{ .Values.gateway.replicas }}
  # A gateway is ready only once a worker has loaded the model.
  progressDeadlineSeconds: {{ add .Values.workers.loadTimeoutSeconds 600 }}
  selector:
    matchLabels:
      {{- include "splitserve.selector" $gateway | nindent 6 }}
  template:
    {{- $args := printf "- --port=8000\n- --router=%s-fleet:50051" .Release.Name }}
    {{- $port := dict "name" "http" "containerPort" 8000 }}
    {{- include "splitserve.frontPod" (merge (dict "args" $args "port" $port "preStopSeconds" 5) $gateway) | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "splitserve.metadata" $gateway | nindent 2 }}
spec:
  type: {{ .Values.gateway.serviceType }}
  selector:
    {{- include "splitserve.selector" $gateway | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# This name leads to every router of the fleet. The gateway asks each whether it is ready.
apiVersion: v1
kind: Service
metadata:
  {{- include "splitserve.metadata" (dict "root" . "component" "fleet") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "splitserve.fleetSelector" (dict "root" . "component" "router") | nindent 4 }}
  ports:
    - {name: grpc, port: 50051}
{{- end }}
