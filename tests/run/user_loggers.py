"""Loggers as a user would write them, for `--gin_import`."""

import atexit
import json
import sys
import threading

released = threading.Event()


class Notes:
    """Notes each call in a file. The call named by `at` then fails, exits or stalls."""

    def __init__(self, file="notes", at=None, trouble=None):
        self.file, self.at, self.trouble = file, at, trouble
        self._note("init")

    def begin_run(self, folder, config):
        self._note("begin_run", str(folder), config)

    def log(self, step, values):
        self._note("log", step, values)
        values.clear()

    def close(self):
        self._note("close")

    def _note(self, call, *arguments):
        with open(self.file, "a") as file:
            print(json.dumps([call, *arguments]), file=file)
        if call != self.at:
            return
        if self.trouble == "fails":
            raise ConnectionError("the server is down")
        if self.trouble == "exits":
            sys.exit(3)
        atexit.register(released.wait)  # As a client does that has something left to send.
        released.wait()


class NoClose:
    def log(self, step, values): ...


class LeavesAThread(NoClose):
    def close(self):
        threading.Thread(target=released.wait, daemon=False).start()
