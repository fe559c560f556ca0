"""Who a request is from, and what each tenant has used. Every router keeps its own accounts."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import grpc

from splitserve.engine.sequence import Precedence
from splitserve.rpc.calls import CallError, TryLaterError, TurnedAwayError
from splitserve.rpc.security import TENANT_KEY, Keyring
from splitserve.rpc.tenants import Tenant
from splitserve.v1.router_pb2 import Usage

_SECONDS_IN_A_MINUTE = 60


class Account:
    """This one is the operator's, which has no limits and uses the cache's salts as they come."""

    name = ""

    def __init__(self) -> None:
        self.streams = 0
        self.outcomes: Counter[str] = Counter()
        # These are named as the fields of `Usage` are.
        self.tokens: Counter[str] = Counter()

    def precedence(self, priority: int) -> Precedence:
        return Precedence(priority)

    def salt(self, cache_salt: str) -> str:
        return cache_salt

    def check(self, answers: int, prompt_tokens: int) -> None:
        """Raises if a new request would pass one of the account's limits."""

    def spend(self, tokens: int) -> None:
        """Counts tokens against the account's rate. A negative number gives them back."""

    def count_prompt(self, usage: Usage) -> None:
        self.tokens.update(prompt_tokens=usage.prompt_tokens, cached_tokens=usage.cached_tokens)

    def count_answer_tokens(self, tokens: int) -> None:
        self.tokens["completion_tokens"] += tokens
        self.spend(tokens)

    @contextmanager
    def serving(self, answers: int, usage: Usage, is_paid: bool) -> Iterator[None]:
        """Lets a request in, or raises. Its streams count for the length of a `with` block."""
        price = 0 if is_paid else usage.prompt_tokens + usage.completion_tokens
        if not is_paid:
            self.check(answers, price)
        self.spend(price)
        self.streams += answers
        try:
            yield
        except (TryLaterError, TurnedAwayError):
            # No worker took the request.
            self.spend(-price)
            raise
        finally:
            self.streams -= answers


class TenantAccount(Account):
    """Its rate is a token bucket that holds a minute's worth. An answer may overdraw it."""

    def __init__(self, tenant: Tenant, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self.name = tenant.name
        self._tenant = tenant
        self._clock = clock
        # These are the tokens that were spent, and that time had not yet made up for at that time.
        self._owed_tokens = 0.0
        self._owed_at = clock()

    def precedence(self, priority: int) -> Precedence:
        return Precedence(max(priority, self._tenant.best_priority), self.name, self._tenant.weight)

    def salt(self, cache_salt: str) -> str:
        """No name has a slash, so no tenant can spell another's salt."""
        return f"tenant/{self.name}/{cache_salt}"

    def check(self, answers: int, prompt_tokens: int) -> None:
        self._tenant.check_answers(answers)
        most = self._tenant.max_streams
        if most and self.streams + answers > most:
            reason = f"The tenant {self.name} has {self.streams} of its {most} streams open."
            raise TryLaterError(reason, seconds=1)
        if limit := self._tenant.tokens_per_minute:
            self.spend(0)
            # A prompt of more than a minute's worth is taken when the bucket is full.
            lacking = self._owed_tokens + min(prompt_tokens, limit) - limit
            if lacking > 0:
                reason = f"The tenant {self.name} has used its {limit:,} tokens a minute."
                raise TryLaterError(reason, seconds=lacking / limit * _SECONDS_IN_A_MINUTE)

    def spend(self, tokens: int) -> None:
        if limit := self._tenant.tokens_per_minute:
            now = self._clock()
            earned = (now - self._owed_at) * limit / _SECONDS_IN_A_MINUTE
            self._owed_tokens = max(0, max(0, self._owed_tokens - earned) + tokens)
            self._owed_at = now


class Accounts:
    def __init__(self, keyring: Keyring) -> None:
        self.tenants = {name: TenantAccount(tenant) for name, tenant in keyring.tenants.items()}
        self._keyring = keyring
        self._operator = Account()

    def of(self, metadata: Mapping[str, str | bytes]) -> tuple[Account, bool]:
        """A call's account, and whether an operator or a gateway made the call.

        The server has already refused the calls that have no key.
        """
        caller = self._keyring.identify(metadata.get("authorization"))
        assert caller is not None
        if caller.tenant:
            return self.tenants[caller.tenant.name], False
        name = metadata.get(TENANT_KEY)
        if name is None:
            return self._operator, True
        if name not in self.tenants:
            message = f"The router has no tenant {name[:100]!r}: give it the gateway's --tenants."
            raise CallError(grpc.StatusCode.INTERNAL, message)
        return self.tenants[name], True
