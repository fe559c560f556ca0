"""Carries the owner of a request's key from the key check to the routes."""

from starlette.types import Scope

from splitserve.gateway.errors import ApiError
from splitserve.rpc.security import OPERATORS_ONLY, Caller
from splitserve.rpc.tenants import Tenant

_SCOPE_KEY = "splitserve.tenant"


def note_caller(scope: Scope, caller: Caller) -> None:
    scope[_SCOPE_KEY] = caller.tenant


def tenant_of(scope: Scope) -> Tenant | None:
    """None stands for an operator, as everyone is where there are no keys."""
    tenant: Tenant | None = scope.get(_SCOPE_KEY)
    return tenant


def require_operator(scope: Scope) -> None:
    if tenant_of(scope):
        raise ApiError(403, OPERATORS_ONLY, code="permission_denied")
