{{- range $role := include "splitserve.roles" . | splitList " " | compact }}
{{- $worker := dict "root" $ "component" $role }}
{{- $own := get $.Values $role }}
{{- $spansPods := gt (int $own.podsPerWorker) 1 }}
{{- $apiVersion := ternary "leaderworkerset.x-k8s.io/v1" "apps/v1" $spansPods }}
{{- $kind := ternary "LeaderWorkerSet" "Deployment" $spansPods }}
---
apiVersion: {{ $apiVersion }}
kind: {{ $kind }}
metadata:
  {{- include "splitserve.metadata" $worker | nindent 2 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ $own.replicas }}
  {{- end }}
  {{- if $spansPods }}
  # The ranks wait for each other, so no pod may wait for its leader to be ready.
  startupPolicy: LeaderCreated
  leaderWorkerTemplate:
    size: {{ $own.podsPerWorker }}
    # A worker stops as a whole when it loses a rank.
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate:
      {{- include "splitserve.workerPod" $worker | nindent 6 }}
  {{- else }}
  progressDeadlineSeconds: {{ add $.Values.workers.loadTimeoutSeconds 600 }}
  selector:
    matchLabels:
      {{- include "splitserve.selector" $worker | nindent 6 }}
  template:
    {{- include "splitserve.workerPod" $worker | nindent 4 }}
  {{- end }}
{{- if $own.autoscaling.enabled }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "splitserve.metadata" $worker | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: {{ $apiVersion }}
    kind: {{ $kind }}
    name: {{ include "splitserve.name" $worker }}
  minReplicaCount: {{ $own.autoscaling.minReplicas }}
  maxReplicaCount: {{ $own.autoscaling.maxReplicas }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ $.Values.keda.prometheusUrl | quote }}
        # Every gateway has the whole figure, and a router only its share.
        query: 'max(splitserve_wanted_workers{namespace="{{ $.Release.Namespace }}",cluster_name="{{ $.Release.Name }}",role="{{ $role }}"})'
        threshold: "1"
        # While the figure is missing, the workers stay as they are.
        ignoreNullValues: "false"
{{- end }}
{{- end }}
