{{- /* This refuses the values that the schema lets through, and that cannot work together. */}}
{{- $values := .Values }}
{{- $secrets := $values.secrets }}
{{- if not (or $values.gateway.enabled $values.cluster.enabled) }}
{{- fail "gateway.enabled and cluster.enabled are both false, which leaves nothing to install." }}
{{- end }}
{{- if and (not $values.gateway.enabled) (not $values.fleet) }}
{{- fail "With gateway.enabled false, fleet must name the fleet of the release that has the gateway." }}
{{- end }}
{{- if gt (len .Release.Name) 40 }}
{{- fail "The release's name has over 40 characters, which would make its pods' names too long." }}
{{- end }}
{{- range list "apiKey" "tenants" }}
{{- if and (get $secrets .).name (not $secrets.cluster.name) }}
{{- fail (printf "secrets.%s needs secrets.cluster too, or anyone could join as a worker." .) }}
{{- end }}
{{- end }}

{{- if $values.cluster.enabled }}
{{- if and (gt (int $values.router.replicas) 1) (not (or $values.redis.enabled $secrets.redisUrl.name)) }}
{{- fail "router.replicas above 1 needs redis.enabled or secrets.redisUrl, as each worker joins only one router." }}
{{- end }}
{{- if and $values.redis.enabled $secrets.redisUrl.name }}
{{- fail "With secrets.redisUrl, set redis.enabled to false." }}
{{- end }}
{{- if and (eq $values.workers.transport "rdma") (not $values.workers.rdma.resource) }}
{{- fail "workers.transport rdma needs workers.rdma.resource, such as rdma/ib or vpc.amazonaws.com/efa." }}
{{- end }}
{{- if and $values.workers.volumes.diskCache (not $values.workers.diskCacheSize) }}
{{- fail "workers.volumes.diskCache needs workers.diskCacheSize, such as 500GiB." }}
{{- end }}
{{- if and (hasPrefix "/" $values.model) (not (and (hasPrefix "/models" $values.model) $values.workers.volumes.models)) }}
{{- fail "A model that is a folder must be under /models, with workers.volumes.models to hold it." }}
{{- end }}
{{- $running := lookup "apps/v1" "Deployment" .Release.Namespace (printf "%s-router" .Release.Name) }}
{{- $served := dig "metadata" "annotations" "splitserve.io/weights" "" $running }}
{{- if and $served (ne $served (include "splitserve.weights" .)) }}
{{- fail (printf "model and revision cannot change from %s, as a router refuses workers with other weights. Install another release with fleet=%s and gateway.enabled=false, and then remove this cluster." $served (include "splitserve.fleet" .)) }}
{{- end }}
{{- end }}

{{- range $role := include "splitserve.roles" . | splitList " " | compact }}
{{- $own := get $values $role }}
{{- $sizes := include "splitserve.sizes" $own.layout | fromYaml }}
{{- $ranks := include "splitserve.ranks" $own.layout | atoi }}
{{- if mod (mul $sizes.dp $sizes.tp) ($sizes.ep | default 1) }}
{{- fail (printf "In %s.layout, ep must divide dp x tp." $role) }}
{{- end }}
{{- if mod $ranks $own.podsPerWorker }}
{{- fail (printf "%s.podsPerWorker must divide the %d ranks of %s." $role $ranks $own.layout) }}
{{- end }}
{{- if and $values.workers.gpu.resource (gt (div $ranks $own.podsPerWorker) (int64 $values.workers.gpu.perNode)) }}
{{- fail (printf "%s.layout needs more GPUs in each pod than workers.gpu.perNode. Raise %s.podsPerWorker." $role $role) }}
{{- end }}
{{- if not (and (dig "limits" "memory" "" $own.resources) (dig "limits" "cpu" "" $own.resources)) }}
{{- if not $values.workers.gpu.resource }}
{{- fail (printf "%s.resources.limits needs cpu and memory, by which a CPU worker sizes its threads and its cache." $role) }}
{{- end }}
{{- end }}
{{- if $own.autoscaling.enabled }}
{{- if not $values.keda.prometheusUrl }}
{{- fail (printf "%s.autoscaling needs keda.prometheusUrl." $role) }}
{{- end }}
{{- if gt (int $own.autoscaling.minReplicas) (int $own.autoscaling.maxReplicas) }}
{{- fail (printf "%s.autoscaling.minReplicas is above maxReplicas." $role) }}
{{- end }}
{{- end }}
{{- end }}
