"""The token cache: each file is tokenised once, into a shard named for the file and the tokenizer.

A shard appears whole or not at all, so an interrupted build keeps the files that it finished.
"""

import dataclasses
import functools
import hashlib
import json
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from paxlite.data import encoding, readers, shards, token_files
from paxlite.data.shards import Shard
from paxlite.data.tokenizers import Tokenizer
from paxlite.errors import InputError
from paxlite.hardware import host

Advance = Callable[[int], None]  # Is told of each further stretch of the files that is done.


@dataclasses.dataclass(frozen=True)
class Cache:
    folder: Path
    tokenizer: Tokenizer
    text_field: str
    vocab_size: int

    def find(self, file: Path) -> Shard | None:
        """The file's shard, if there is a whole one."""
        return shards.read(self._folder_of(file))

    def build(self, files: Sequence[Path], advance: Advance) -> None:
        """Makes the files' shards. Processes that share the cache share out the files."""
        cores = host.cores()
        failed = threading.Event()

        def report(size: int) -> None:
            if failed.is_set():
                raise InputError("another file has failed.")  # Its error is the one that is shown.
            advance(size)

        with ThreadPoolExecutor(cores) as encoders, ThreadPoolExecutor(cores) as builders:
            # First the files that no other process is working on, and then a wait for the rest.
            for wait in (False, True):
                build = functools.partial(self._build, encoders, cores, report, wait)
                try:
                    done = list(builders.map(build, files))
                except BaseException:
                    failed.set()
                    raise
                files = [file for file, is_done in zip(files, done, strict=True) if not is_done]

    def _folder_of(self, file: Path) -> Path:
        is_tokens = token_files.is_token_file(file)
        reading = [self.vocab_size] if is_tokens else [self.tokenizer.fingerprint, self.text_field]
        identity: list[Any] = [shards.FORMAT_VERSION, *reading, str(file)]
        for path in (file, *token_files.companions(file)):
            try:
                status = path.stat()
            except OSError as error:
                needed = f", which {file.name} needs" if path != file else ""
                raise InputError(f"cannot read {path}{needed}: {error.strerror}.") from error
            identity += [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        return (
            self.folder / "tokens" / hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]
        )

    def _build(self, pool: Executor, cores: int, advance: Advance, wait: bool, file: Path) -> bool:
        """Whether the shard exists now. Without `wait`, it does not if another process has it."""
        import filelock

        folder = self._folder_of(file)
        partial = folder.with_suffix(".partial")
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(folder.with_suffix(".lock"), blocking=wait):
                if self.find(file):
                    advance(file.stat().st_size)
                    return True
                for leftover in (folder, partial):  # Of damage, or of a build that was cut off.
                    shutil.rmtree(leftover, ignore_errors=True)
                partial.mkdir()
                try:
                    self._write(partial, file, pool, cores, advance)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
        except filelock.Timeout:
            return False
        except OSError as error:
            if error.filename in map(str, (file, *token_files.companions(file))):
                raise InputError(f"cannot read {error.filename}: {error.strerror}.") from error
            raise InputError(
                f"cannot keep tokens in {self.folder}: {error.strerror}. Set CACHE_DIR to a "
                "folder that can be written and has room.",
                "CACHE_DIR",
            ) from error
        return True

    def _write(
        self, folder: Path, file: Path, pool: Executor, cores: int, advance: Advance
    ) -> None:
        with file.open("rb") as stream:
            if token_files.is_token_file(file):
                found = token_files.describe(file)
                content = token_files.checked_tokens(file, stream, found, self.vocab_size)
                shards.write_pointer(folder, file, found, _reporting(content, stream, advance))
            else:
                documents = readers.documents(file, stream, self.text_field)
                batches = encoding.encode(documents, self.tokenizer, pool, ahead=cores)
                shards.write(
                    folder, _reporting(batches, stream, advance), self.tokenizer.vocab_size
                )


def _reporting(items: Iterable[Any], stream: Any, advance: Advance) -> Iterator[Any]:
    """`items`, with word after each of how much further `stream` has been read."""
    done, size = 0, os.fstat(stream.fileno()).st_size
    for item in items:
        yield item
        now = max(done, stream.tell())
        advance(now - done)
        done = now
    advance(size - done)
