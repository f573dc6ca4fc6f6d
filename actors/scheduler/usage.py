"""What attempts are charged, what they were measured to use, and the report of both."""

import time
from collections.abc import Iterable, Iterator, Mapping

from duetto.actors.scheduler.attempts import device_group
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.core.jobs import Run
from duetto.platform.store.store import DAY, Charge
from duetto.platform.store.writer import MeasuredUse
from duetto.platform.topology import Node
from duetto.platform.units import MILLI

IDLE_BELOW = 0.05  # the mean utilisation under which GPUs count as idle
_REPORT_DELAY = 10.0  # Reports are this late at most, which blurs the times between them.


def charges(run: Run, start: float, end: float, use: MeasuredUse, nodes: Mapping[str, Node]) -> Iterator[Charge]:
    """The charges for each day of the run, by the model of its main devices. The attempt counts on its last day."""
    request = run.job.request
    by_model: dict[str, list[float]] = {}  # devices, their price per second, and CPU time
    for share in run.shares:
        node = nodes[share.node]
        group = device_group(node, share.model)
        devices = (group.count if group else node.cpus) if request.exclusive else request.amount / MILLI
        totals = by_model.setdefault(share.model, [0.0, 0.0, 0.0])
        totals[0] += devices
        totals[1] += devices * (group.price if group else node.cpu_price) / 3600
        totals[2] += (use.cpu_seconds or 0) / len(run.shares)
    last_day = int(end // DAY)
    for day in range(int(min(start, end) // DAY), last_day + 1):
        seconds = max(min(end, (day + 1) * DAY) - max(start, day * DAY), 0)
        part = seconds / (end - start) if end > start else 1
        for model, (devices, rate, cpu_seconds) in by_model.items():
            held = devices * seconds
            measured = 0 if use.gpu_utilization is None else held
            amounts = (held, rate * seconds, cpu_seconds * part, measured, measured * (use.gpu_utilization or 0))
            yield Charge(day, run.job.user, model, int(day == last_day), *amounts)


def usage_rows(charged: Iterable[Charge], by_month: bool) -> Iterator[pb.UsageRow]:
    groups: dict[tuple[str, str, str], list[Charge]] = {}
    for charge in charged:
        month = time.strftime("%Y-%m", time.gmtime(charge.day * DAY)) if by_month else ""
        groups.setdefault((month, charge.user, charge.model), []).append(charge)
    for (month, user, model), group in sorted(groups.items()):
        measured = sum(charge.measured_gpu_seconds for charge in group)
        yield pb.UsageRow(
            month=month,
            user=user,
            model=model,
            attempts=sum(charge.attempts for charge in group),
            device_hours=sum(charge.device_seconds for charge in group) / 3600,
            fee=sum(charge.fee for charge in group),
            cpu_hours=sum(charge.cpu_seconds for charge in group) / 3600,
            gpu_utilization=sum(charge.busy_gpu_seconds for charge in group) / measured if measured else None,
        )


class GpuIdleness:
    """Follows one attempt's GPUs. Nodes report the mean over the whole run, which hides a recent stop in the work."""

    def __init__(self, began: float) -> None:
        self._began = began
        self._since = began
        self._busy_before = 0.0  # seconds, up to `_since`
        self.idle_since: float | None = None  # Since then, their mean utilisation has been under `IDLE_BELOW`.

    def note(self, now: float, mean: float) -> None:
        busy, span = mean * (now - self._began), now - self._since
        if busy - self._busy_before > IDLE_BELOW * span + mean * _REPORT_DELAY:
            self._since, self._busy_before, self.idle_since = now, busy, None
        elif span >= 6 * _REPORT_DELAY or mean < IDLE_BELOW / 5:
            self.idle_since = self._since
