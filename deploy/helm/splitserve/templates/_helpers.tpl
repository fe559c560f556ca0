{{/* The templates that take a component get a dict of "root" and "component". */}}

{{- define "splitserve.fleet" -}}
{{ .Values.fleet | default .Release.Name }}
{{- end }}

{{- define "splitserve.name" -}}
{{ .root.Release.Name }}-{{ .component }}
{{- end }}

{{- define "splitserve.releaseSelector" -}}
app.kubernetes.io/name: splitserve
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "splitserve.selector" -}}
{{ include "splitserve.releaseSelector" .root }}
app.kubernetes.io/component: {{ .component }}
{{- end }}

{{/* This selects a component's pods in every release of the fleet. */}}
{{- define "splitserve.fleetSelector" -}}
splitserve.io/fleet: {{ include "splitserve.fleet" .root | quote }}
app.kubernetes.io/component: {{ .component }}
{{- end }}

{{- define "splitserve.labels" -}}
{{ include "splitserve.selector" . }}
splitserve.io/fleet: {{ include "splitserve.fleet" .root | quote }}
{{- end }}

{{- define "splitserve.metadata" -}}
name: {{ include "splitserve.name" . }}
labels:
  {{- include "splitserve.labels" . | nindent 2 }}
{{- end }}

{{/* The roles that have workers, with spaces between them. */}}
{{- define "splitserve.roles" -}}
{{- if .Values.cluster.enabled }}
{{- if or .Values.prefill.replicas .Values.prefill.autoscaling.enabled }}prefill {{ end }}decode
{{- end }}
{{- end }}

{{/* These take a layout, such as "dp=4,tp=2". The first gives its sizes as YAML. */}}
{{- define "splitserve.sizes" -}}
{{- $sizes := dict "dp" 1 "tp" 1 "pp" 1 }}
{{- range splitList "," . }}
{{- $term := splitList "=" . }}
{{- $_ := set $sizes (first $term) (last $term | atoi) }}
{{- end }}
{{- toYaml $sizes }}
{{- end }}

{{- define "splitserve.ranks" -}}
{{- $sizes := include "splitserve.sizes" . | fromYaml }}
{{- mul $sizes.dp $sizes.tp $sizes.pp }}
{{- end }}

{{/* A cluster holds one set of weights, which this names. */}}
{{- define "splitserve.weights" -}}
{{ .Values.model | default "demo" }}@{{ .Values.revision | default "main" }}
{{- end }}
