"""What each user holds and has held: quotas, and the decaying usage behind fair share."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from duetto.platform.core.jobs import Job, Request
from duetto.platform.core.machines import Pool, totals_held
from duetto.platform.core.rules import EACH_USER, Amounts, FairShare, Quota
from duetto.platform.units import MILLI, format_size

RESOURCES = ("CPUs", "memory", "GPUs", "FPGAs")  # in the order of `Request.totals`
_RECENT_JOBS = 200
_TIMES_THE_OTHERS = 4


def format_amount(resource: str, amount: float) -> str:
    if resource == "memory":
        return f"{format_size(amount)} of memory"
    return f"{amount / MILLI:,.10g} {resource.removesuffix('s') if amount == MILLI else resource}"


def _as_totals(amounts: Amounts, models: Sequence[str], missing: float) -> list[float]:
    scaled = [(amounts.cpus, MILLI), (amounts.memory, 1), (amounts.gpus, MILLI), (amounts.fpgas, MILLI)]
    scaled += [(amounts.gpu_models.get(model), MILLI) for model in models]
    return [missing if amount is None else round(amount * scale) for amount, scale in scaled]


def _gpus_held(request: Request, pool: Pool, model: str) -> int:
    if request.exclusive:
        return sum(each.site.size for each in pool.machine.pools if each.kind == "gpu" and each.site.model == model)
    return request.milligpus if pool.site.model == model else 0


class Account:
    """One quota and its use. Each list has an entry for each of `resources`: the four totals, then the GPU models."""

    def __init__(self, name: str, quota: Quota) -> None:
        self.name = name
        self.models = tuple(quota.gpu_models)
        self.resources = (*RESOURCES, *(f"{model} GPUs" for model in self.models))
        self.own = _as_totals(quota, self.models, math.inf)
        borrowed = _as_totals(quota.borrow, self.models, 0)
        self.ceiling = [own + more for own, more in zip(self.own, borrowed, strict=True)]
        self.used = [0] * len(self.resources)

    def left(self, borrowing: bool) -> list[float]:
        """In the order of `Request.totals`."""
        limits = self.ceiling if borrowing else self.own
        return [limits[position] - self.used[position] for position in range(len(RESOURCES))]

    def depends_on_site(self, request: Request) -> bool:
        """Whether `Request.totals` alone cannot tell if the quota allows the request."""
        return request.exclusive or bool(self.models and request.milligpus)

    def amounts(self, request: Request, pools: Sequence[Pool]) -> list[int]:
        by_model = (sum(_gpus_held(request, pool, model) for pool in pools) for model in self.models)
        return [*totals_held(request, pools), *by_model]

    def amounts_like(self, request: Request, pool: Pool) -> list[int]:
        """If all of the request's nodes were like this one. A gang that passes on each of its sites passes on all."""
        return [amount * request.nodes for amount in self.amounts(request, (pool,))]

    def excess(self, amounts: Sequence[int], borrowing: bool) -> int | None:
        """The position of a resource of which these amounts would take more than is left."""
        limits = self.ceiling if borrowing else self.own
        for position, amount in enumerate(amounts):
            if amount and self.used[position] + amount > limits[position]:
                return position
        return None

    def add(self, amounts: Sequence[int], sign: int) -> None:
        for position, amount in enumerate(amounts):
            self.used[position] += sign * amount


class Quotas:
    def __init__(self, quotas: Mapping[str, Quota]) -> None:
        self._default = quotas.get(EACH_USER)
        self._accounts: dict[str, Account] = {}
        for name, quota in quotas.items():
            if name != EACH_USER:
                self._accounts.update(dict.fromkeys(quota.users or (name,), Account(name, quota)))
        self.lends = any(any(_as_totals(quota.borrow, tuple(quota.gpu_models), 0)) for quota in quotas.values())
        self.has_models = any(quota.gpu_models for quota in quotas.values())
        self.charges: dict[int, tuple[Account, list[int]]] = {}  # by running job

    def account(self, user: str) -> Account | None:
        if self._default is not None and user not in self._accounts:
            self._accounts[user] = Account(user, self._default)
        return self._accounts.get(user)

    def affords(self, user: str, request: Request, borrowing: bool) -> bool:
        account = self.account(user)
        return account is None or account.excess(request.totals, borrowing) is None

    def charge(self, job: Job, pools: Sequence[Pool]) -> None:
        if account := self.account(job.user):
            amounts = account.amounts(job.request, pools)
            account.add(amounts, 1)
            self.charges[job.id] = (account, amounts)

    def release(self, job: int) -> None:
        if job in self.charges:
            account, amounts = self.charges.pop(job)
            account.add(amounts, -1)


@dataclass
class _Use:
    seconds: float = 0.0  # of the whole cluster, decayed up to `at`
    at: float = 0.0
    rate: float = 0.0  # the part of the cluster that the user holds
    runs: int = 0


class Usage:
    """Each user's decayed use of the cluster. A job counts by the resource of which it holds the largest part."""

    def __init__(self, settings: FairShare) -> None:
        self.settings = settings
        self._lifetime = settings.half_life / math.log(2)
        self._users: dict[str, _Use] = {}
        self._everybody = _Use(at=-math.inf)
        self._typical_job = 0.0  # the mean usage of recent jobs
        self._jobs_seen = 0
        self._rates: dict[int, float] = {}  # by job, since the cluster may change size while it runs

    def set_settings(self, settings: FairShare, now: float) -> None:
        for use in (*self._users.values(), self._everybody):
            self._advance(use, now)
        self.settings, self._lifetime = settings, settings.half_life / math.log(2)

    def _at(self, user: str, now: float) -> _Use:
        use = self._users.get(user)
        if use is None:
            use = self._users[user] = _Use(at=now)
        return self._advance(use, now)

    def _advance(self, use: _Use, now: float) -> _Use:
        if now > use.at:
            faded = -math.expm1((use.at - now) / self._lifetime)
            use.seconds += (use.rate * self._lifetime - use.seconds) * faded
            use.at = now
        return use

    def started(self, job: Job, totals: Iterable[int], cluster_size: Iterable[int], now: float) -> None:
        if job.id in self._rates:  # the running jobs are counted again when the rules change
            return
        rate = 0.0
        for amount, size in zip(totals, cluster_size, strict=True):
            if size and amount > rate * size:
                rate = amount / size
        self._rates[job.id] = rate
        for use in (self._at(job.user, now), self._advance(self._everybody, now)):
            use.rate += rate
            use.runs += 1

    def ended(self, job: Job, started: float, now: float) -> None:
        rate = self._rates.pop(job.id)
        for use in (self._at(job.user, now), self._advance(self._everybody, now)):
            use.runs -= 1
            use.rate = (use.rate - rate) * bool(use.runs)
        self._jobs_seen += self._jobs_seen < _RECENT_JOBS
        self._typical_job += (rate * (now - started) - self._typical_job) / self._jobs_seen

    def per_weight(self, user: str, now: float, horizon: float) -> float:
        """Lower goes first. Running jobs count `horizon` seconds ahead, so an empty cluster is shared out."""
        use = self._at(user, now)
        return (use.seconds + use.rate * min(horizon, self._lifetime)) / self.settings.weights.get(user, 1.0)

    def runs(self, user: str) -> int:
        return self._users[user].runs if user in self._users else 0

    def margin(self, usages: Iterable[tuple[float, str]], now: float) -> float:
        """How far apart these users' usages may be before that counts.

        A few jobs more or less are chance, and ordering users by them would only spoil the policy's order. But the
        margin shrinks with what all other users have had, so users who have the cluster to themselves get none.
        """
        users = self._users
        others = self._advance(self._everybody, now).seconds - sum(users[user].seconds for _, user in usages)
        return max(min(self.settings.margin * self._typical_job, _TIMES_THE_OTHERS * others), 0.0)

    def dump(self, now: float) -> dict[str, list[float]]:
        return {user: [self._at(user, now).seconds, now] for user in self._users}

    def load(self, usage: Mapping[str, Iterable[float]]) -> None:
        for user, (seconds, at) in usage.items():
            use = self._at(user, at)
            use.seconds = seconds * math.exp((at - use.at) / self._lifetime)
            everybody = self._advance(self._everybody, at)
            everybody.seconds += seconds * math.exp((at - everybody.at) / self._lifetime)
