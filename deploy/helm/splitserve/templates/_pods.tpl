{{/* What the pods of all components share. These take a dict of "root" and "component". */}}

{{- define "splitserve.podBasics" -}}
{{- $own := get .root.Values .component -}}
automountServiceAccountToken: false
enableServiceLinks: false
{{- with .root.Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- with $own.nodeSelector }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- with $own.tolerations }}
tolerations: {{ toJson . }}
{{- end }}
securityContext:
  runAsNonRoot: {{ not .asRoot }}
  runAsUser: {{ if .asRoot }}0{{ else }}1000{{ end }}
  runAsGroup: 1000
  fsGroup: 1000
  # Otherwise every start would walk the models' volume.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* This takes a list of the capabilities to keep. */}}
{{- define "splitserve.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    {{- with . }}
    add: {{ toJson . }}
    {{- end }}
{{- end }}

{{- define "splitserve.image" -}}
image: {{ printf "%s:%s" .Values.image.repository .Values.image.tag | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "splitserve.commonArgs" -}}
- --host=0.0.0.0
- --metrics-port=9090
- --log-format=json
- --drain-timeout={{ .Values.drainTimeoutSeconds | int }}
{{- with .Values.otlpTracesEndpoint }}
- {{ printf "--otlp-traces-endpoint=%s" . | quote }}
{{- end }}
{{- end }}

{{- define "splitserve.targetArgs" -}}
{{- with .Values.targets.ttftMs }}
- --target-ttft-ms={{ . }}
{{- end }}
{{- with .Values.targets.itlMs }}
- --target-itl-ms={{ . }}
{{- end }}
{{- end }}

{{/* This takes a variable's name and an entry of `secrets`. */}}
{{- define "splitserve.secretVariable" -}}
{{- $secret := last . }}
{{- if $secret.name }}
- name: {{ first . }}
  valueFrom:
    secretKeyRef: {name: {{ $secret.name | quote }}, key: {{ $secret.key | quote }}}
{{- end }}
{{- end }}

{{/* A pod has `seconds` to get a 200 from `path`. Only a hung process fails the liveness probe. */}}
{{- define "splitserve.probes" -}}
startupProbe:
  httpGet: {path: {{ .path }}, port: metrics}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: {{ div .seconds 5 | add1 }}
readinessProbe:
  httpGet: {path: /health, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /live, port: metrics}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}

{{/* The gateway's and the router's pods differ in `args`, `env`, `port` and `preStopSeconds`. */}}
{{- define "splitserve.frontPod" -}}
{{- $values := .root.Values }}
{{- $own := get $values .component -}}
metadata:
  labels:
    {{- include "splitserve.labels" . | nindent 4 }}
spec:
  {{- include "splitserve.podBasics" . | nindent 2 }}
  terminationGracePeriodSeconds: {{ add $values.drainTimeoutSeconds .preStopSeconds 5 }}
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels:
          {{- include "splitserve.selector" . | nindent 10 }}
  containers:
    - name: {{ .component }}
      {{- include "splitserve.image" .root | nindent 6 }}
      command: [splitserve, {{ .component }}]
      args:
        {{- include "splitserve.commonArgs" .root | nindent 8 }}
        {{- .args | nindent 8 }}
        {{- if $values.secrets.tenants.name }}
        - --tenants=/tenants/tenants.yaml
        {{- end }}
        {{- range $own.extraArgs }}
        - {{ quote . }}
        {{- end }}
      env:
        - {name: HOME, value: /tmp}
        {{- include "splitserve.secretVariable" (list "SPLITSERVE_SECRET" $values.secrets.cluster) | indent 8 }}
        {{- include "splitserve.secretVariable" (list "SPLITSERVE_API_KEY" $values.secrets.apiKey) | indent 8 }}
        {{- .env | default "" | nindent 8 }}
      ports:
        - {{ toJson .port }}
        - {name: metrics, containerPort: 9090}
      {{- include "splitserve.probes" (dict "path" "/live" "seconds" 120) | nindent 6 }}
      {{- with .preStopSeconds }}
      # A Service goes on sending new connections to a pod for a moment after it is told to leave.
      lifecycle:
        preStop:
          exec: {command: [sleep, {{ quote . }}]}
      {{- end }}
      resources: {{ toJson $own.resources }}
      {{- include "splitserve.containerSecurity" list | nindent 6 }}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        {{- if $values.secrets.tenants.name }}
        - {name: tenants, mountPath: /tenants, readOnly: true}
        {{- end }}
  volumes:
    - {name: tmp, emptyDir: {}}
    {{- with $values.secrets.tenants }}
    {{- if .name }}
    - name: tenants
      secret:
        secretName: {{ quote .name }}
        items: [{key: {{ quote .key }}, path: tenants.yaml}]
    {{- end }}
    {{- end }}
{{- end }}
