"""Runs the checks in turn, each under a time limit, and reports them."""

import dataclasses
import logging
import os
import textwrap
import traceback
from collections.abc import Callable
from typing import NamedTuple

from paxlite.doctor import devices, software
from paxlite.doctor.small_run import SmallRun
from paxlite.doctor.speeds import Speeds
from paxlite.errors import InputError, RunError, StuckError, gist
from paxlite.experiment import Training
from paxlite.hardware import cluster, deadline
from paxlite.jobs import experts_check
from paxlite.jobs.job import Job
from paxlite.planner.measurements import Measurements
from paxlite.storage.json_values import JsonObject

logger = logging.getLogger(__name__)

_CHANNEL = "doctor"


class Finding(NamedTuple):
    name: str
    ok: bool
    detail: str


@dataclasses.dataclass
class Examination:
    training: Training
    findings: list[Finding] = dataclasses.field(default_factory=list)
    measurements: Measurements | None = None

    @property
    def ok(self) -> bool:
        return all(finding.ok for finding in self.findings)

    def run(self, start: Callable[[], Job]) -> None:
        """`start` joins the other processes. A `StuckError` ends it, with the findings so far."""
        self._check("versions", software.versions)
        if not (job := self._started(start)):
            return
        small, speeds = SmallRun(job), Speeds(job)
        self._check("processes", lambda: software.processes(job))
        self._check("transfers", lambda: devices.transfers(small.job))
        self._check("collectives", lambda: devices.collectives(small.job))
        self._check("attention", lambda: devices.attention(job))
        if experts_check.CHECK.asked(job):
            self._check("experts", lambda: devices.experts(job))
        self._check("offload", lambda: devices.offload(job))
        self._check("checkpoint", small.checkpoint)
        self._check("pipeline", small.pipeline)
        self._check("speeds", speeds.measure)
        self.measurements = speeds.measurements

    def as_json(self) -> JsonObject:
        return {"ok": self.ok, "checks": [finding._asdict() for finding in self.findings]}

    def as_text(self) -> str:
        lines = []
        for name, ok, detail in self.findings:
            lead = f"{'ok' if ok else 'FAILED':8}{name:13}"
            for line in detail.splitlines():
                wrapped = textwrap.wrap(line, 79, break_long_words=False, break_on_hyphens=False)
                for part in wrapped:
                    lines.append(lead + part)
                    lead = " " * len(lead)
        failed = [finding.name for finding in self.findings if not finding.ok]
        return "\n".join([*lines, f"Failed: {', '.join(failed)}." if failed else "All is well."])

    def _started(self, start: Callable[[], Job]) -> Job | None:
        seconds = self.training.peer_timeout_seconds + self._seconds
        late = f"the devices did not start within {seconds:g} seconds. See if a job holds them."
        try:
            return deadline.within(seconds, start, late)
        except StuckError as error:
            advice = "PEER_TIMEOUT_SECONDS is how long `doctor` waits for the other processes."
            self.findings.append(Finding("processes", False, f"{error} {advice}"))
            raise StuckError("the checks that need the devices were not made.") from error
        except RuntimeError as error:
            advice = "See that the driver works, and that no other job holds the devices."
            self.findings.append(Finding("processes", False, f"{gist(error)}\n{advice}"))
            if cluster.size() > 1:  # The others may be waiting for this one.
                raise StuckError("the checks that need the devices were not made.") from error
            return None

    def _check(self, name: str, check: Callable[[], str]) -> None:
        logger.info("Checking: %s.", name)
        own = Finding(name, True, "")

        def on_every_process() -> Finding:
            nonlocal own
            own = _finding(name, check)
            for process, detail in cluster.gather(None if own.ok else own.detail, _CHANNEL).items():
                where = f"On process {process}: " if cluster.size() > 1 else ""
                return Finding(name, False, where + detail)
            return own

        late = (
            f"It did not end within {self._seconds:g} seconds. A device, a link or the storage "
            "may have hung, or another process may have failed: see its output. On GPUs, "
            "NCCL_DEBUG=INFO says more."
        )
        try:
            self.findings.append(deadline.within(self._seconds, on_every_process, late))
        except StuckError as error:
            self.findings.append(Finding(name, False, str(error) if own.ok else own.detail))
            raise StuckError(f"the checks after {name!r} were not made.") from error

    @property
    def _seconds(self) -> float:
        return self.training.check_timeout_seconds


def _finding(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, True, check())
    except StuckError:
        raise
    except (InputError, RunError) as error:
        return Finding(name, False, str(error))
    except Exception as error:  # Whatever a driver or a compiler raises is a finding too.
        advice = "Look at the checks above. If they passed, please report this output."
        frames = traceback.extract_tb(error.__traceback__)[-3:]
        where = " < ".join(f"{os.path.basename(f.filename)}:{f.lineno}" for f in reversed(frames))
        what = f"{type(error).__name__}: {gist(error)[:500]}"
        return Finding(name, False, f"{what}\nAt {where}.\n{advice}")
