"""One attempt's TensorBoard event file.

It is written in the caller's thread. tensorboardX's `SummaryWriter` has a thread of its own, which
dies of a full disk and leaves its caller waiting for ever.
"""

import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)


class Events:
    def __init__(self, folder: Path, steps_taken: int) -> None:
        self._folder, self._steps_taken = folder, steps_taken
        self._is_tried = False
        self._writer: Any = None

    def open(self) -> None:
        if self._is_tried:
            return
        self._is_tried = True
        try:
            from tensorboardX.event_file_writer import EventsWriter
            from tensorboardX.proto.event_pb2 import Event, SessionLog
        except ImportError:  # A run on random tokens needs nothing but JAX's own family and gin.
            logger.warning("tensorboardX is not installed, so there will be no event files.")
            return
        self._folder.mkdir(exist_ok=True)
        self._writer = EventsWriter(str(self._folder / "events"), f".{time.time_ns()}")
        # TensorBoard then hides the events of an earlier attempt from this step on.
        start = SessionLog(status=SessionLog.START)
        step = self._steps_taken + 1
        self._writer.write_event(Event(wall_time=time.time(), step=step, session_log=start))

    def write(self, row: Mapping[str, Any]) -> None:
        if not self._writer:
            return
        from tensorboardX.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), step=row["step"])
        for name, value in row.items():
            if name != "step" and value is not None:
                event.summary.value.add(tag=name, simple_value=value)
        self._writer.write_event(event)

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
