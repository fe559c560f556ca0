{{- if and .Values.cluster.enabled .Values.redis.enabled }}
{{- $redis := dict "root" . "component" "redis" }}
# Routers rebuild all that Redis holds, so it has no volume.
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "splitserve.metadata" $redis | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "splitserve.selector" $redis | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "splitserve.labels" $redis | nindent 8 }}
    spec:
      {{- include "splitserve.podBasics" $redis | nindent 6 }}
      containers:
        - name: redis
          image: {{ .Values.redis.image | quote }}
          command: [redis-server]
          args: [--bind, 0.0.0.0, --protected-mode, "no", --save, ""]
          ports:
            - {name: redis, containerPort: 6379}
          {{- range list "readinessProbe" "livenessProbe" }}
          {{ . }}:
            exec: {command: [redis-cli, ping]}
            timeoutSeconds: 5
          {{- end }}
          resources: {{ toJson .Values.redis.resources }}
          {{- include "splitserve.containerSecurity" list | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "splitserve.metadata" $redis | nindent 2 }}
spec:
  selector:
    {{- include "splitserve.selector" $redis | nindent 4 }}
  ports:
    - {name: redis, port: 6379}
{{- end }}
