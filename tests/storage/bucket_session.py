"""Runs commands against an emulator of the storage API, and prints what came of them as JSON.

test_bucket.py starts it in a network namespace of its own, where only loopback exists.
"""

import fcntl
import json
import os
import socket
import struct
import sys

from gcp_storage_emulator.handlers import objects
from gcp_storage_emulator.server import HANDLERS, create_server

from tests import runs

SIOCSIFFLAGS, UP_AND_RUNNING = 0x8914, 0x49
PORT = 9023


def with_generation(handler):
    """Adds a header that Google sends and TensorStore needs, but the emulator omits."""

    def serve(request, response, storage):
        handler(request, response, storage)
        if response.status < 300 and "object_id" in request.params:
            stored = storage.get_file_obj(
                request.params["bucket_name"], request.params["object_id"]
            )
            response["x-goog-generation"] = str(stored["generation"])

    return serve


def main(steps):
    for _, by_method in HANDLERS:
        if by_method.get("GET") in (objects.get, objects.download):
            by_method["GET"] = with_generation(by_method["GET"])
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", UP_AND_RUNNING))
    url = f"http://127.0.0.1:{PORT}"
    os.environ |= {
        "STORAGE_EMULATOR_HOST": url,
        "TENSORSTORE_GCS_HTTP_URL": url,
        "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
        # No client is to look for credentials at a metadata address.
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
        "GCE_METADATA_ROOT": "127.0.0.1:1",
        "NO_GCE_CHECK": "true",
        "FSSPEC_GCS_TOKEN": "anon",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    }
    import gcsfs

    with create_server("127.0.0.1", PORT, in_memory=True, default_bucket="bucket"):
        bucket, results = gcsfs.GCSFileSystem(token="anon", use_listings_cache=False), []
        for step in steps:
            if isinstance(step, dict):
                bucket.pipe({name: text.encode() for name, text in step.items()})
            else:
                results.append(runs.alone(step))
        names = bucket.find("bucket")
        texts = {n: bucket.cat_file(n).decode() for n in names if n.endswith((".jsonl", ".csv"))}
    print(json.dumps({"results": results, "names": names, "texts": texts}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
