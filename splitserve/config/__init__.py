"""Every setting of the services, each declared once.

A field that is annotated with a `Flag` is also a command-line flag, named after the field, and a
`SPLITSERVE_*` variable. `cli/flags.py` makes those from the declarations here.
"""

from splitserve.config.engine import (
    SMALL_STEP_TOKENS,
    CacheDType,
    DType,
    EngineConfig,
    HubConfig,
    KernelChoice,
    Quantisation,
    Role,
    RuntimeConfig,
    TierConfig,
    TransportName,
    WeightCacheConfig,
)
from splitserve.config.flag import (
    DEFAULT_GRPC_PORT,
    DEFAULT_HOST,
    DEFAULT_PORT,
    DEFAULT_ROUTER,
    DEFAULT_URL,
    MAX_PORT,
    ApiKey,
    CaCerts,
    Flag,
    Host,
    KernelCache,
    Port,
)
from splitserve.config.folders import user_cache
from splitserve.config.security import Security
from splitserve.config.services import ClusterConfig, GatewayConfig, RouterConfig, WorkerConfig
from splitserve.config.serving import (
    HttpConfig,
    LatencyTargets,
    LogConfig,
    RoutingConfig,
    RoutingPolicyName,
)
from splitserve.config.timeouts import Timeouts

__all__ = [
    "DEFAULT_GRPC_PORT",
    "DEFAULT_HOST",
    "DEFAULT_PORT",
    "DEFAULT_ROUTER",
    "DEFAULT_URL",
    "MAX_PORT",
    "SMALL_STEP_TOKENS",
    "ApiKey",
    "CaCerts",
    "CacheDType",
    "ClusterConfig",
    "DType",
    "EngineConfig",
    "Flag",
    "GatewayConfig",
    "Host",
    "HttpConfig",
    "HubConfig",
    "KernelCache",
    "KernelChoice",
    "LatencyTargets",
    "LogConfig",
    "Port",
    "Quantisation",
    "Role",
    "RouterConfig",
    "RoutingConfig",
    "RoutingPolicyName",
    "RuntimeConfig",
    "Security",
    "TierConfig",
    "Timeouts",
    "TransportName",
    "WeightCacheConfig",
    "WorkerConfig",
    "user_cache",
]
