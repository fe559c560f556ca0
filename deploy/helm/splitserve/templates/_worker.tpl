{{/* A worker's pod. It takes a dict of "root" and of "component", which is the role. */}}
{{- define "splitserve.workerPod" -}}
{{- $values := .root.Values }}
{{- $workers := $values.workers }}
{{- $own := get $values .component }}
{{- $hasRdma := not (empty $workers.rdma.resource) }}
{{- $devices := dict }}
{{- with $workers.gpu.resource }}
{{- $_ := set $devices . (div (include "splitserve.ranks" $own.layout) $own.podsPerWorker) }}
{{- end }}
{{- with $workers.rdma.resource }}
{{- $_ := set $devices . $workers.rdma.perPod }}
{{- end -}}
metadata:
  labels:
    {{- include "splitserve.labels" . | nindent 4 }}
  annotations: {{ toJson $workers.podAnnotations }}
spec:
  {{- $asRoot := and $hasRdma $workers.rdma.runAsRoot }}
  {{- include "splitserve.podBasics" (merge (dict "asRoot" $asRoot) .) | nindent 2 }}
  # After its drain, a worker may need 45 s to move its streams and to save its cache.
  terminationGracePeriodSeconds: {{ add $values.drainTimeoutSeconds 45 }}
  containers:
    - name: {{ .component }}
      {{- include "splitserve.image" .root | nindent 6 }}
      command: [splitserve, {{ .component }}]
      args:
        {{- include "splitserve.commonArgs" .root | nindent 8 }}
        {{- include "splitserve.targetArgs" .root | indent 8 }}
        - --router={{ .root.Release.Name }}-router:50051
        - --grpc-port=50051
        - --advertise-host=$(POD_IP)
        - --own-container
        - --layout={{ $own.layout }}
        - --transport={{ $workers.transport }}
        - --weight-cache=/weights
        {{- if not $workers.gpu.resource }}
        - --devices=cpu
        {{- end }}
        {{- if gt (int $own.podsPerWorker) 1 }}
        - --nnodes={{ $own.podsPerWorker }}
        - --node-rank=$(LWS_WORKER_INDEX)
        - --master-addr=$(LWS_LEADER_ADDRESS)
        {{- end }}
        {{- with $workers.diskCacheSize }}
        - --disk-cache=/kv
        - {{ printf "--disk-cache-size=%s" . | quote }}
        {{- end }}
        {{- with $values.model }}
        - {{ printf "--model=%s" . | quote }}
        {{- end }}
        {{- with $values.revision }}
        - {{ printf "--revision=%s" . | quote }}
        {{- end }}
        {{- range concat $workers.extraArgs $own.extraArgs }}
        - {{ quote . }}
        {{- end }}
      env:
        - name: POD_IP
          valueFrom:
            fieldRef: {fieldPath: status.podIP}
        - {name: HOME, value: /tmp}
        - {name: HF_HOME, value: /models/huggingface}
        - {name: XDG_CACHE_HOME, value: /models}
        - {name: SPLITSERVE_KERNEL_CACHE, value: /kernels}
        {{- include "splitserve.secretVariable" (list "SPLITSERVE_SECRET" $values.secrets.cluster) | indent 8 }}
        {{- include "splitserve.secretVariable" (list "HF_TOKEN" $values.secrets.hfToken) | indent 8 }}
        {{- range $workers.env }}
        - {{ toJson . }}
        {{- end }}
      ports:
        - {name: grpc, containerPort: 50051}
        - {name: metrics, containerPort: 9090}
      {{- include "splitserve.probes" (dict "path" "/health" "seconds" $workers.loadTimeoutSeconds) | nindent 6 }}
      resources: {{ merge (dict "limits" $devices) (deepCopy $own.resources) | toJson }}
      {{- include "splitserve.containerSecurity" (ternary (list "IPC_LOCK") list $hasRdma) | nindent 6 }}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        - {name: shared-memory, mountPath: /dev/shm}
        - {name: models, mountPath: /models}
        - {name: kernels, mountPath: /kernels}
        - {name: weights, mountPath: /weights}
        - {name: disk-cache, mountPath: /kv}
  volumes:
    - {name: tmp, emptyDir: {}}
    - name: shared-memory
      emptyDir: {medium: Memory, sizeLimit: {{ $workers.sharedMemory }}}
    {{- range $name, $source := $workers.volumes }}
    - {{ merge (dict "name" (kebabcase $name)) ($source | default (dict "emptyDir" dict)) | toJson }}
    {{- end }}
{{- end }}
