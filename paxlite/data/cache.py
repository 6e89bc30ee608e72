"""The token cache: each file is tokenised once, into a shard named for the file and the tokenizer.

An entry appears whole or not at all, so an interrupted build keeps the files that it finished.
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
from typing import BinaryIO, TypeVar

from paxlite.data import encoding, kinds, readers, row_index, shards, tfds, token_files
from paxlite.data.chat.tokenizer import ChatTokenizer
from paxlite.data.row_index import RowIndex
from paxlite.data.shards import Shard, Stretch
from paxlite.data.tokenizers import Tokenizer
from paxlite.data.windows import Corpus
from paxlite.errors import InputError, StorageError
from paxlite.hardware import host
from paxlite.storage import paths

T = TypeVar("T")
Advance = Callable[[int], None]  # Is told of each further stretch of the files that is done.

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


@dataclasses.dataclass(frozen=True)
class Cache:
    folder: Path
    chat: ChatTokenizer
    text_field: str | None
    data_format: kinds.Format | None
    vocab_size: int

    @property
    def tokenizer(self) -> Tokenizer:
        return self.chat.plain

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

        def build(wait: bool, file: Path) -> bool:
            def read(folder: Path) -> Shard | None:
                if shard := shards.read(folder):  # Another process has made it.
                    report(file.stat().st_size)
                return shard

            write = functools.partial(self._write, file, encoders, cores, report)
            return self._ensure(self._folder_of(file), read, write, wait)

        with ThreadPoolExecutor(cores) as encoders, ThreadPoolExecutor(cores) as builders:
            # First the files that no other process is working on, and then a wait for the rest.
            for wait in (False, True):
                try:
                    done = list(builders.map(functools.partial(build, wait), files))
                except BaseException:
                    failed.set()
                    raise
                files = [file for file, is_done in zip(files, done, strict=True) if not is_done]

    def row_index(self, corpus: Corpus, length: int, packed: bool) -> RowIndex:
        folder = self.folder / "rows" / _key(corpus.fingerprint, length, packed)
        write = functools.partial(row_index.write, corpus=corpus, length=length, packed=packed)
        if not row_index.read(folder):
            self._ensure(folder, row_index.read, write, wait=True)
        if not (index := row_index.read(folder)):
            raise StorageError(f"{folder} was removed as it was made. Run the same command again.")
        return index

    def _folder_of(self, file: Path) -> Path:
        kind = kinds.of(file, self.data_format)
        kinds.check_is_read(file, kind)
        identity: list[object] = [str(file), kind.format, tfds.listed_records(file)]
        if kind.is_tokens:
            identity.append(self.vocab_size)
        else:
            identity += [self.tokenizer.fingerprint, self.text_field]
            if self.tokenizer.vocab_size > self.vocab_size:  # The shard is checked against it.
                identity.append(self.vocab_size)
            if self.chat.fingerprint and not kind.is_text:
                identity.append(self.chat.fingerprint)
        for path in (file, *token_files.companions(file)):
            try:
                status = path.stat()
            except OSError as error:
                if path != file:
                    raise token_files.lacks_index(file, error) from error
                raise InputError(f"cannot read {path}: {error.strerror}.") from error
            identity += [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        return self.folder / "tokens" / _key(*identity)

    def _ensure(
        self,
        folder: Path,
        read: Callable[[Path], object],
        write: Callable[[Path], None],
        wait: bool,
    ) -> bool:
        """Whether the entry exists now. Without `wait`, it does not if another process has it."""
        import filelock

        partial = folder.with_suffix(".partial")
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(folder.with_suffix(".lock"), blocking=wait):
                if read(folder):
                    return True
                for leftover in (folder, partial):  # Of damage, or of a build that was cut off.
                    shutil.rmtree(leftover, ignore_errors=True)
                partial.mkdir()
                try:
                    write(partial)
                    for file in partial.iterdir():  # Or a power cut could leave zeros for tokens.
                        paths.flush(file)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
        except filelock.Timeout:
            return False
        except OSError as error:
            message = (
                f"cannot keep tokens in {self.folder}: {error.strerror}. Set CACHE_DIR to a "
                "folder that can be written and has room."
            )
            if paths.is_full(error):
                raise StorageError(message) from error
            raise InputError(message, "CACHE_DIR") from error
        return True

    def _write(
        self, file: Path, pool: Executor, cores: int, advance: Advance, folder: Path
    ) -> None:
        for companion in token_files.companions(file):
            _open(companion).close()
        with _open(file) as stream:
            if kinds.of(file).is_tokens:
                found = token_files.describe(file)
                content = token_files.checked_tokens(file, stream, found, self.vocab_size)
                shards.write_pointer(folder, file, found, _reporting(content, stream, advance))
            else:
                documents = readers.documents(file, stream, self.text_field, self.data_format)
                batches = encoding.encode(documents, self.chat, pool, ahead=cores)
                batches = _reporting(self._within_vocabulary(file, batches), stream, advance)
                shards.write(folder, batches, self.tokenizer.vocab_size)

    def _within_vocabulary(self, file: Path, batches: Iterable[Stretch]) -> Iterator[Stretch]:
        """A text model may lack its tokenizer's last special tokens, such as one for images."""
        for batch in batches:
            if (largest := int(batch.tokens.max(initial=0))) >= self.vocab_size:
                raise InputError(
                    f"{file} holds the name of the special token {largest}, but VOCAB_SIZE is "
                    f"{self.vocab_size}. Raise it, or take the name out of the text.",
                    "VOCAB_SIZE",
                )
            yield batch


def _key(*identity: object) -> str:
    return hashlib.sha256(json.dumps([shards.FORMAT_VERSION, *identity]).encode()).hexdigest()[:32]


def _open(file: Path) -> BinaryIO:
    try:
        stream = file.open("rb")
        is_pointer = stream.peek().startswith(_LFS_POINTER)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}.") from error
    if is_pointer:
        stream.close()
        raise InputError(
            f"{file} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository."
        )
    return stream


def _reporting(items: Iterable[T], stream: BinaryIO, advance: Advance) -> Iterator[T]:
    """`items`, with word after each of how much further `stream` has been read."""
    done, size = 0, os.fstat(stream.fileno()).st_size
    for item in items:
        yield item
        now = max(done, stream.tell())
        advance(now - done)
        done = now
    advance(size - done)
