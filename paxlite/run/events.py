"""One attempt's TensorBoard event file.

It is written in the caller's thread. TensorBoard's own writer has a thread of its own, which a full
disk would end.
"""

import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

logger = logging.getLogger(__name__)


class Events:
    def __init__(self, folder: Path, steps_taken: int) -> None:
        self._folder, self._steps_taken = folder, steps_taken
        self._is_tried = False
        self._writer: RecordWriter | None = None

    def open(self) -> None:
        if self._is_tried:
            return
        self._is_tried = True
        try:
            from tensorboard.compat.proto.event_pb2 import Event, SessionLog
            from tensorboard.summary.writer.record_writer import RecordWriter
        except ImportError:  # A run on random tokens needs nothing but JAX's own family and gin.
            logger.warning("tensorboard is not installed, so there will be no event files.")
            return
        self._folder.mkdir(exist_ok=True)
        # TensorBoard reads the files that have "tfevents" in their names, in the order of those.
        name = f"events.out.tfevents.{int(time.time())}.{time.time_ns()}"
        self._writer = RecordWriter((self._folder / name).open("wb"))
        self._add(Event(file_version="brain.Event:2"))
        # It then hides the events of an earlier attempt from this step on.
        start = SessionLog(status=SessionLog.START)
        self._add(Event(step=self._steps_taken + 1, session_log=start))

    def write(self, row: Mapping[str, float | None]) -> None:
        if not self._writer:
            return
        from tensorboard.compat.proto.event_pb2 import Event

        event = Event(step=row["step"])
        for name, value in row.items():
            if name != "step" and value is not None:
                event.summary.value.add(tag=name, simple_value=value)
        self._add(event)

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _add(self, event: "Event") -> None:
        assert self._writer
        event.wall_time = time.time()
        self._writer.write(event.SerializeToString())
