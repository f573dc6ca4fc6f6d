"""The part of `Client` that is about the cluster and the service."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from duetto.client.job_options import Word, duration_seconds
from duetto.client.messages import build_request, valid_text
from duetto.client.moments import parse_moment
from duetto.client.results import as_dict
from duetto.platform.api.connection import Connection
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.errors import InputError


class ClusterCalls:
    _connection: Connection

    def info(self) -> dict[str, Any]:
        """What `duetto info --json` prints. Fails at once if no service is ready."""
        info = as_dict(self._connection.call("Info", pb.Empty(), pb.ServiceInfo, timeout=30, repeatable=False))
        policy = info.pop("policy")
        return {
            **info,
            "policy": policy["name"],
            "previous_policy": policy["previous"] or None,
            "fallbacks": policy["fallbacks"],
            "policy_config": json.loads(policy["config"] or "{}"),
            "rules": json.loads(info["rules"] or "{}"),
            "rule_changes": json.loads(info["rule_changes"] or "{}"),
            "clients": json.loads(info["clients"] or "{}"),
            "nodes": self.nodes(),
        }

    def nodes(self) -> list[dict[str, Any]]:
        return [as_dict(node) for node in self._connection.call("Nodes", pb.Empty(), pb.NodeList).nodes]

    def usage(
        self, *, since: float = 0, until: float | None = None, user: str = "", by_month: bool = False
    ) -> list[dict[str, Any]]:
        """Device-hours, fees and measured use by user and model, over the UTC days between two Unix times."""
        request = build_request(pb.UsageRequest, since=since, until=until, user=user, by_month=by_month)
        return [as_dict(row) for row in self._connection.call("Usage", request, pb.UsageReply).rows]

    def speeds(self) -> list[dict[str, Any]]:
        """Each program's relative speed on each device model, as learnt from its jobs' progress."""
        return [as_dict(row) for row in self._connection.call("Speeds", pb.Empty(), pb.SpeedList).speeds]

    def drain(self, node: str | Iterable[str], reason: str = "") -> None:
        """Start nothing more on one node, or on several, as in `gpu-[01-08]`."""
        self._connection.call("Drain", build_request(pb.NodeRequest, name=_joined(node), reason=reason), pb.Empty)

    def resume(self, node: str | Iterable[str]) -> None:
        self._connection.call("Resume", build_request(pb.NodeRequest, name=_joined(node)), pb.Empty)

    def rules(self) -> dict[str, Any]:
        """The scheduling rules in force, in the form of the setting `rules`. Those at their defaults are left out."""
        info = self._connection.call("Info", pb.Empty(), pb.ServiceInfo)
        return dict(json.loads(info.rules))

    def set_rules(self, changes: Mapping[str, Any] | None = None, *, reset: Iterable[str] = ()) -> None:
        """Merge changes such as `{"limits": {"max_time": "2d"}}` into the rules. None removes a quota or a window.

        They outlive a restart, and override the configuration until their dotted keys are given in `reset`.
        """
        try:
            text = json.dumps(dict(changes or {}), allow_nan=False)
        except (TypeError, ValueError) as error:
            raise InputError(f"the changes to the rules must be plain data: {error}") from error
        request = build_request(pb.SetRulesRequest, changes=text, reset=[reset] if isinstance(reset, str) else reset)
        self._connection.call("SetRules", request, pb.Empty, repeatable=not request.reset)

    def add_maintenance(
        self,
        name: str,
        start: float | str,
        *,
        end: float | str | None = None,
        duration: float | str | None = None,
        nodes: str | Iterable[str] = (),
        reason: str = "",
    ) -> None:
        """Plan jobs around a window on some nodes, or on all. A time is a Unix time, or text as for `not_before`."""
        if (end is None) == (duration is None):
            raise InputError("give a maintenance window either its end or its duration")
        begins, names = _moment(start), [nodes] if isinstance(nodes, str) else [*nodes]
        ends = begins + duration_seconds(duration or 0) if end is None else _moment(end)
        window = {"start": begins, "end": ends, "duration": None, "nodes": names, "reason": reason}
        self.set_rules({"maintenance": {name: window}})

    def remove_maintenance(self, name: str) -> None:
        if name not in self.rules().get("maintenance", ()):
            raise InputError(f"there is no maintenance window {name!r}")
        self.set_rules({"maintenance": {name: None}})

    def create_token(self, user: str, *, admin: bool = False) -> dict[str, Any]:
        """The new token, with its `secret`, which can never be shown again."""
        request = build_request(pb.CreateTokenRequest, user=user, admin=admin)
        return as_dict(self._connection.call("CreateToken", request, pb.Token, repeatable=False))

    def tokens(self) -> list[dict[str, Any]]:
        listed = map(as_dict, self._connection.call("ListTokens", pb.Empty(), pb.TokenList).tokens)
        return [{key: value for key, value in token.items() if key != "secret"} for token in listed]

    def revoke_token(self, token_id: int) -> None:
        self._connection.call(
            "RevokeToken", build_request(pb.RevokeTokenRequest, id=token_id), pb.Empty, repeatable=False
        )

    def set_policy(self, policy: Word) -> str:
        """Switch to a named policy, or to a file on the service's machine. Returns the name now in force."""
        request = pb.SetPolicyRequest(policy=valid_text(os.fsdecode(policy)))
        return self._connection.call("SetPolicy", request, pb.PolicyInfo, repeatable=False).name

    def roll_back_policy(self) -> str:
        """Undo the latest switch. Returns the name now in force."""
        return self._connection.call(
            "SetPolicy", pb.SetPolicyRequest(roll_back=True), pb.PolicyInfo, repeatable=False
        ).name

    def shutdown(self, running: str = "leave") -> None:
        """Begin to stop the service. Its running jobs are left to go on, or it can `drain` or `cancel` them first."""
        if running.upper() not in pb.ShutdownRequest.Mode.DESCRIPTOR.values_by_name:
            raise InputError(f"{running!r} is not one of leave, drain and cancel")
        self._connection.call("Shutdown", pb.ShutdownRequest(mode=running.upper()), pb.Empty, repeatable=False)  # type: ignore[arg-type]


def _moment(value: float | str) -> float:
    return parse_moment(value) if isinstance(value, str) else value


def _joined(nodes: str | Iterable[str]) -> str:
    return nodes if isinstance(nodes, str) else ",".join(nodes)
