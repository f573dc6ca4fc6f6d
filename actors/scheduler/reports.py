"""Takes what nodes report about running attempts: their progress, and what they have used."""

from collections.abc import Callable, Sequence

from duetto.actors.scheduler.attempts import parse_spec
from duetto.actors.scheduler.recorder import AttemptProgress, Recorder
from duetto.actors.scheduler.usage import GpuIdleness
from duetto.platform.core import events
from duetto.platform.core.core import Core
from duetto.platform.core.jobs import Job
from duetto.platform.launch.messages import ProgressReport, UsageReport
from duetto.platform.store.queries import Queries
from duetto.platform.store.writer import MeasuredUse

_MOST_PROGRAM_NAMES = 10_000
_PROGRAM_NAME_LENGTH = 60


class ReportHandler:
    def __init__(self, core: Core, recorder: Recorder, queries: Queries, clock: Callable[[], float]) -> None:
        self.program_names: dict[str, str] = {}  # the start of each unnamed program's command, by `USER/PROGRAM`
        self.taken = 0  # reports of progress
        self._core = core
        self._recorder = recorder
        self._queries = queries
        self._clock = clock

    def progressed(self, reports: Sequence[ProgressReport]) -> None:
        """Nothing is stored: a node keeps an attempt's latest report, and sends it again after a restart."""
        now = self._clock()
        for report in reports:
            run = self._recorder.open_run(report.job)
            if run is None or run.attempt != report.attempt:
                continue
            written = max(now - report.age, self._recorder.began.get(report.job) or now)
            self._core.apply(events.Progressed(written, report.job, report.attempt, report.done))
            known, earlier = self._core.progress(report.job), self._recorder.progress.get(report.job)
            done = report.done if known is None or known.done is None else known.done
            restart = known.restart if known and run.resumed else None
            self._recorder.progress[report.job] = AttemptProgress(done, earlier.reports + 1 if earlier else 1, restart)
            self.taken += 1
            if not earlier and run.job.name == run.job.program:
                self._note_program_name(run.job)

    def measured(self, reports: Sequence[UsageReport]) -> None:
        """Nothing is stored until the attempt ends. A report covers all the attempt's nodes."""
        for report in reports:
            run = self._recorder.open_run(report.job)
            if run and run.attempt == report.attempt:
                self._recorder.use[report.job] = MeasuredUse(
                    report.cpu_seconds, report.peak_memory, report.gpu_utilization
                )
                if report.gpu_utilization is not None and (began := self._recorder.began.get(report.job)) is not None:
                    idleness = self._recorder.gpu_idleness.setdefault(report.job, GpuIdleness(began))
                    idleness.note(self._clock(), report.gpu_utilization)

    def _note_program_name(self, job: Job) -> None:
        """The core knows a program without a name only by a key, which would tell its user nothing."""
        key = f"{job.user}/{job.program}"
        if key not in self.program_names:
            first, *rest = parse_spec(self._queries.job(job.id).spec).command
            command = b" ".join([first.rpartition(b"/")[2], *rest])[:_PROGRAM_NAME_LENGTH]
            self.program_names[key] = command.decode(errors="replace")
            if len(self.program_names) > _MOST_PROGRAM_NAMES:
                del self.program_names[next(iter(self.program_names))]
