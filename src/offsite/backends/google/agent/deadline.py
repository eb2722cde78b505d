"""A TPU's startup script: it ends the node at its lifetime, since Google offers no deadline for TPUs.

It travels alone, in the create request, so it imports nothing of offsite. The monitor borrows its metadata calls.
"""

import json
import os
import time
from typing import Optional

ATTRIBUTE = "offsite-deadline"


def metadata(path: str, value: Optional[bytes] = None) -> str:
    import urllib.request

    host = os.environ.get("GCE_METADATA_HOST") or "metadata.google.internal"
    url = f"http://{host}/computeMetadata/v1/{path}"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(url, value, {"Metadata-Flavor": "Google"}, method="PUT" if value else "GET")
    with direct.open(request, timeout=5) as response:
        return str(response.read().decode())


def token() -> str:
    return str(json.loads(metadata("instance/service-accounts/default/token"))["access_token"])


def main() -> None:
    import syslog
    import urllib.request

    if os.fork():
        return  # the boot waits for startup scripts
    os.setsid()
    for stream in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    booted = time.monotonic()
    while True:
        try:
            plan = json.loads(metadata("instance/attributes/" + ATTRIBUTE))
            time.sleep(max(0.0, booted + plan["seconds"] - time.monotonic()))
            headers = {"Authorization": "Bearer " + token(), "Content-Type": "application/json"}
            urllib.request.urlopen(urllib.request.Request(plan["url"], b"", headers, method=plan["method"]), timeout=60)
        except Exception as error:  # whatever went wrong, giving up would leave the node billing
            syslog.syslog(syslog.LOG_ERR, f"offsite could not end this node at its lifetime: {error!r}")
        time.sleep(10)


if __name__ == "__main__":
    main()
