"""metrics.jsonl and TensorBoard's event files, written so that a resume can cut them back to its checkpoint."""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any, BinaryIO

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import FileWriter, SummaryWriter


class EventFile:
    """In the place of TensorBoard's writer, whose thread hides a full disk and reopens the file for each number."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.records = file, RecordWriter(file)
        self.step, self.logged_at = 0, 0.0
        self.scalars: dict[str, float] = {}  # of that step; one record for them all is several times faster
        self.add_event(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def add_scalar(self, tag: str, value: float, step: int) -> None:
        if step != self.step or tag in self.scalars:
            self.write_scalars()
        self.step, self.logged_at, self.scalars[tag] = step, time.time(), value

    def write_scalars(self) -> None:
        if self.scalars:
            event = Event(wall_time=self.logged_at, step=self.step)
            for tag, value in self.scalars.items():
                event.summary.value.add(tag=tag, simple_value=value)
            self.scalars = {}
            self.records.write(event.SerializeToString())

    def add_event(self, event: Any) -> None:
        self.write_scalars()
        self.records.write(event.SerializeToString())

    def get_logdir(self) -> str:
        return os.path.dirname(self.file.name)

    def flush(self) -> None:
        self.write_scalars()
        self.file.flush()

    close = flush  # the file is the run's to close


class Writer(SummaryWriter):
    """A script's `run.writer`: torch's own, but for where its events go."""

    def __init__(self, events: EventFile) -> None:
        self.events, self.direct_writer = events, FileWriter.__new__(FileWriter)  # its __init__ would start the thread
        self.direct_writer.event_writer = events
        super().__init__(events.get_logdir())
        self.all_writers: Any = {events.get_logdir(): self.direct_writer}

    def _get_file_writer(self) -> FileWriter:
        return self.direct_writer

    def add_scalar(self, tag: str, scalar_value: Any, global_step: Any = None, *more: Any, **options: Any) -> None:
        if type(scalar_value) is float and type(global_step) is int and not (more or options):
            self.events.add_scalar(tag, scalar_value, global_step)
        else:
            super().add_scalar(tag, scalar_value, global_step, *more, **options)


class Logs:
    """Opens the files, after cutting back those that exist to their `sizes` in bytes."""

    def __init__(self, folder: Path, sizes: dict[str, int], run_id: str) -> None:
        for path in [*folder.glob("metrics.jsonl"), *folder.glob(f"events.out.tfevents.*.{run_id}")]:
            os.truncate(path, min(sizes.get(path.name, 0), path.stat().st_size))
        # Each part of a run has its own event file, since an open TensorBoard loses its place in one that was cut.
        names = ["metrics.jsonl", f"events.out.tfevents.{time.time_ns()}.{run_id}"]
        self.sizes, self.files = sizes, [(folder / name).open("ab") for name in names]
        self.events = EventFile(self.files[1])
        self.writer = Writer(self.events)

    def add_row(self, step: int, seconds: float, values: dict[str, float]) -> None:
        row = {"global_step": step, "wall_seconds": round(seconds, 3), **values}
        self.files[0].write(json.dumps(row).encode() + b"\n")

    def flush(self) -> None:
        self.files[0].flush()
        self.events.flush()

    def sync(self) -> dict[str, int]:
        """Put the files on disk, and return their sizes."""
        self.flush()
        for file in self.files:
            os.fsync(file.fileno())
        return self.sizes | {Path(file.name).name: os.fstat(file.fileno()).st_size for file in self.files}

    def close(self) -> None:
        for closable in [self.events, self.writer, *self.files]:
            with contextlib.suppress(OSError):  # on a full disk, the first error has been reported
                closable.close()  # type: ignore[attr-defined]
