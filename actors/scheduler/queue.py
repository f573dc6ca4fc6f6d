"""The queue's whole API: the calls about jobs, and those about the cluster and the service."""

import asyncio
import json
import logging
import math
import os

import msgspec

from duetto.actors.scheduler.job_calls import JobCalls
from duetto.actors.scheduler.job_reads import LogReader
from duetto.actors.scheduler.job_tokens import JobTokens
from duetto.actors.scheduler.loop import SchedulerLoop
from duetto.actors.scheduler.policies import PolicySwitch
from duetto.actors.scheduler.usage import charges, usage_rows
from duetto.actors.scheduler.views import node_views
from duetto.platform.api import limits
from duetto.platform.api.access import Authenticator, Caller, new_secret, token_hash
from duetto.platform.api.errors import NotFoundError, UnavailableError
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.api.specs import STATES, check_names, check_words
from duetto.platform.core.events import RulesChanged
from duetto.platform.errors import InputError
from duetto.platform.formats.documents import as_plain_data
from duetto.platform.store.store import DAY
from duetto.platform.store.writer import MeasuredUse
from duetto.platform.units import MILLI

log = logging.getLogger(__name__)

_REPAIRS_SHOWN_FOR = 7 * DAY
_LONGEST_PATH = 4096


class Queue(JobCalls):
    def __init__(
        self, loop: SchedulerLoop, logs: LogReader, authenticator: Authenticator, policies: PolicySwitch
    ) -> None:
        super().__init__(loop, logs)
        self.fixed_info: pb.ServiceInfo | None = None  # It is set once jobs can run, and never changes.
        self.stopping = asyncio.Event()  # It is set when the service may stop.
        self._store = self.scheduler.store
        self._authenticator = authenticator
        self._policies = policies
        self.scheduler.on_flushed.append(self._stop_if_idle)

    def give_jobs_tokens(self, secret: str, administrator: str | None) -> None:
        """Call it before the scheduler recovers, so that the attempts which it adopts have theirs too."""
        tokens = JobTokens(secret, self.scheduler.open_run, administrator)
        self.scheduler.give_tokens(tokens)
        self._authenticator.identify_job = tokens.identify

    async def info(self, caller: Caller, request: pb.Empty) -> pb.ServiceInfo:
        if self.fixed_info is None:
            raise UnavailableError("it is still starting")
        counts = {STATES[state].value: jobs for state, jobs in self._queries.counts().items()}
        info = pb.ServiceInfo(policy=self._policies.info(), jobs=counts, user=caller.user, admin=caller.admin)
        info.MergeFrom(self.fixed_info)
        info.rules = json.dumps(as_plain_data(self.scheduler.core.rules))
        info.rule_changes = json.dumps(self.scheduler.rule_changes.changes)
        info.warnings.extend(filter(None, [self.scheduler.rule_changes.problem]))
        info.totals.update(self.scheduler.totals)
        info.warnings.extend(self._policies.warnings())
        recently = self.scheduler.clock() - _REPAIRS_SHOWN_FOR
        info.warnings.extend(note for time, note in self._store.setting("repairs", []) if time > recently)
        if self.scheduler.blocked:
            info.warnings.append(f"no job can start: {self.scheduler.blocked}")
        if self.scheduler.paused:
            info.warnings.append("the service is stopping, and starts no more jobs")
        return info

    async def nodes(self, caller: Caller, request: pb.Empty) -> pb.NodeList:
        return pb.NodeList(nodes=node_views(self.scheduler))

    async def usage(self, caller: Caller, request: pb.UsageRequest) -> pb.UsageReply:
        if not math.isfinite(request.since + request.until):
            raise InputError("`since` or `until` is not a time")
        now, scheduler = self.scheduler.clock(), self.scheduler
        first, last = (
            request.since // DAY,
            math.ceil(min(max(request.until, 0), now + DAY) / DAY) - 1 if request.HasField("until") else math.inf,
        )
        charged = self._store.usage(first, last)
        for job, run in scheduler.core.running.items():
            if (began := scheduler.began_at(job)) is not None:
                so_far = charges(run, began, now, scheduler.use.get(job, MeasuredUse()), scheduler.nodes)
                charged += [charge for charge in so_far if first <= charge.day <= last]
        theirs = (charge for charge in charged if request.user in ("", charge.user))
        return pb.UsageReply(rows=usage_rows(theirs, request.by_month))

    async def speeds(self, caller: Caller, request: pb.Empty) -> pb.SpeedList:
        """A program is shown by its command, so a user gets only their own."""
        return pb.SpeedList(
            speeds=[
                pb.LearntSpeed(
                    user=row.user,
                    program=os.fsencode(row.program),
                    command=os.fsencode(self.scheduler.program_names.get(f"{row.user}/{row.program}", "")),
                    devices=row.amount / MILLI,
                    model=row.model,
                    speed=row.speed,
                    uncertainty=row.deviation,
                    jobs=row.jobs,
                )
                for row in self.scheduler.core.learnt_speeds()
                if caller.owns(row.user)
            ]
        )

    async def drain(self, caller: Caller, request: pb.NodeRequest) -> pb.Empty:
        caller.require_admin()
        check_names("the reason", [request.reason])
        for name in self._known_nodes(request.name):
            self.scheduler.drain(name, request.reason or f"drained by {caller.user}")
        log.info("node drained", extra={"user": caller.user, "node": request.name})
        self.loop.settle()
        return pb.Empty()

    async def resume(self, caller: Caller, request: pb.NodeRequest) -> pb.Empty:
        caller.require_admin()
        for name in self._known_nodes(request.name):
            self.scheduler.resume(name)
        log.info("node resumed", extra={"user": caller.user, "node": request.name})
        self.loop.settle()
        return pb.Empty()

    async def create_token(self, caller: Caller, request: pb.CreateTokenRequest) -> pb.Token:
        caller.require_admin()
        user = request.user
        check_names("a user's name", [user])
        if not user or not user.isprintable() or user != user.strip() or user == "*":
            raise InputError(f"{user!r} cannot be a user's name")
        secret, now = new_secret(), self.scheduler.clock()
        token_id = self._store.add_token(token_hash(secret), user, request.admin, now)
        self._authenticator.callers[token_hash(secret)] = Caller(user, request.admin)
        log.info("token created", extra={"user": caller.user, "token_id": token_id, "for": user})
        return pb.Token(id=token_id, user=user, admin=request.admin, created=now, secret=secret)

    async def list_tokens(self, caller: Caller, request: pb.Empty) -> pb.TokenList:
        caller.require_admin()
        stored = self._store.tokens()
        return pb.TokenList(tokens=[pb.Token(id=t.id, user=t.user, admin=t.admin, created=t.created) for t in stored])

    async def revoke_token(self, caller: Caller, request: pb.RevokeTokenRequest) -> pb.Empty:
        caller.require_admin()
        token = next((token for token in self._store.tokens() if token.id == request.id), None)
        if token is None:
            raise NotFoundError(f"there is no token {request.id}")
        self._authenticator.callers.pop(token.hash, None)  # It stops working at once, even if the disk is full.
        self._store.remove_token(token.id)
        log.info("token revoked", extra={"user": caller.user, "token_id": token.id})
        return pb.Empty()

    async def set_policy(self, caller: Caller, request: pb.SetPolicyRequest) -> pb.PolicyInfo:
        caller.require_admin()
        if not request.policy and not request.roll_back:
            raise InputError("name a policy, or ask for a roll-back")
        check_words("the policy's name", [request.policy.encode()], _LONGEST_PATH)
        self.scheduler.set_policy(await self._policies.switch(request.policy or None))
        log.info("policy switched", extra={"user": caller.user, "policy": self._policies.info().name})
        self.loop.settle()
        return self._policies.info()

    async def set_rules(self, caller: Caller, request: pb.SetRulesRequest) -> pb.Empty:
        caller.require_admin()
        check_words("the changes to the rules", [request.changes.encode()], limits.WORD_BYTES + 1)
        try:
            changes = msgspec.json.decode(request.changes or "{}", type=dict)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"the changes to the rules are not a JSON object: {error}") from error
        now = self.scheduler.clock()
        self.scheduler.apply(RulesChanged(now, self.scheduler.rule_changes.change(changes, request.reset, now)))
        log.info("rules changed", extra={"user": caller.user, "changes": changes, "reset": request.reset[:20]})
        self.loop.settle()
        return pb.Empty()

    async def shutdown(self, caller: Caller, request: pb.ShutdownRequest) -> pb.Empty:
        caller.require_admin()
        if request.mode not in pb.ShutdownRequest.Mode.values():
            raise InputError("the mode is unknown")
        log.info("stopping", extra={"user": caller.user, "mode": pb.ShutdownRequest.Mode.Name(request.mode).lower()})
        self.scheduler.pause()
        if request.mode == pb.ShutdownRequest.LEAVE:
            self.stopping.set()
        elif request.mode == pb.ShutdownRequest.CANCEL:
            for job in self._queries.summaries(self.scheduler.underway()).values():
                if job.state == pb.RUNNING:
                    self.scheduler.cancel(job, f"cancelled by {caller.user}, who stopped the service")
        self.loop.wake()
        return pb.Empty()

    def _known_nodes(self, text: str) -> list[str]:
        names = self._node_names(text)
        if unknown := [name for name in names if name not in self.scheduler.nodes]:
            raise NotFoundError(f"there is no node {unknown[0]!r}")
        return names

    def _stop_if_idle(self) -> None:
        if self.scheduler.paused and not self.scheduler.underway():
            self.stopping.set()
