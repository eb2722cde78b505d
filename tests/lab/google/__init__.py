"""A stand-in for Google Cloud, inside the lab's unrouted network. Its machines are real hosts that really go away.

It answers at lab.address, also as the metadata server. Every request and reply is checked against Google's discovery
documents, and anything invalid fails the test. Where an error's text matters, it is one that users have reported.
Other texts, and the timings, are made up.
"""

import itertools
import socket
import threading
import time
from collections import defaultdict

from lab.machine import BOARD
from lab.needs import PYTHON, need_root
from lab.process import wait_until

from .compute import Compute
from .guest import Guest
from .server import Hangup, Refusal, not_found, serve
from .storage import BUCKET, Storage
from .tpu import Tpu

PROJECT, ZONE, ACCOUNT = "lab-project", "us-central1-a", "researcher@example.com"
PROJECTS = (PROJECT, "another-project")
ZONES = (ZONE, "us-central1-b", "us-central2-b", "us-east1-b", "us-east1-c", "us-east4-a", "us-west1-a")
ARCHIVE = f"gs://{BUCKET}/runs"
SCOPES = {
    "compute": ("cloud-platform", "compute"),
    "tpu": ("cloud-platform",),
    "storage": ("cloud-platform", "read_write"),
}

LISTEN = """
import socket, sys
listener = socket.create_server((sys.argv[1], 0), backlog=64)
with socket.socket(socket.AF_UNIX) as parent:
    parent.connect(sys.argv[2])
    socket.send_fds(parent, [b"."], [listener.fileno()])
"""
# One process, which ends with either side of the tunnel.
TUNNEL = """
import os, select, socket, sys
line = socket.create_connection((sys.argv[1], sys.argv[2]))
sinks = {0: line.makefile("wb"), line.fileno(): sys.stdout.buffer}
while data := os.read(source := select.select(list(sinks), [], [])[0][0], 2**16):
    sinks[source].write(data)
    sinks[source].flush()
"""
# The real gcloud takes seconds to start, and its tunnel leads to Google.
GCLOUD = f"""
echo "$*" >> {BOARD}/gcloud.calls
case "$1 $2" in
"auth print-access-token")
    cat {BOARD}/token 2>/dev/null || {{ echo "ERROR: No active account is selected." >&2; exit 1; }};;
"compute start-iap-tunnel")
    exec {PYTHON} -IS -c '{TUNNEL}' "$(cat {BOARD}/$3.address)" "$4";;
*) exit 2;;
esac
"""


class Cloud:
    def __init__(self, lab):
        need_root("hosts that listen on port 22")
        self.lab = lab
        self.compute, self.tpu, self.storage = Compute(self), Tpu(self), Storage(self)
        self.guests = {}  # by machine name
        self.requests, self.complaints = [], []
        self.refused = set()  # addresses of machines that are off
        self.power = threading.RLock()

        # Settings for tests.
        self.projects, self.zones = set(PROJECTS), set(ZONES)  # every method is refused in any other
        self.not_offered = {}  # zone -> the machine and accelerator types that it lacks
        self.networks = {f"projects/{project}/global/networks/default": () for project in PROJECTS}  # -> subnetworks
        self.account = ACCOUNT  # whose the user's token is
        self.zone_errors = {}  # zone -> the error of its operations
        self.failed_creates_linger = False
        self.impatient_waits = False
        self.dies_silently = False
        self.denied_to_machines = set()  # prefixes of method ids
        self.page_size = 500
        self.os_login, self.os_login_keys = False, []
        self.guest_attributes = True
        self.host_options = {}
        self.on_boot = lambda guest: None
        self.tolerated = set()  # query keys that the documents lack

        self._hooks = defaultdict(list)
        self._threads = []
        self._tokens = (f"token-{number}" for number in itertools.count())
        self.expire_token()
        self._server = serve(self, self._listen())
        self.address = "{}:{}".format(*self._server.server_address)
        self.url = f"http://{self.address}"

    def connect(self, client):
        """Aims all of a client's Google addresses here."""
        client.machine.install("gcloud", GCLOUD)
        settings = f"[core]\nproject = {PROJECT}\naccount = {ACCOUNT}\n[compute]\nzone = {ZONE}\n"
        client.write("~/.config/gcloud/configurations/config_default", settings)
        client.write("~/.config/gcloud/active_config", "default")
        paths = {"COMPUTE": "/compute/v1/", "TPU": "/", "OSLOGIN": "/", "STORAGE": "/storage/v1/"}
        client.env |= {f"CLOUDSDK_API_ENDPOINT_OVERRIDES_{api}": self.url + path for api, path in paths.items()}
        client.env |= {f"GCE_METADATA_{name}": self.address for name in ("HOST", "ROOT", "IP")}
        return client

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        for thread in self._threads:
            thread.join()
        for name in list(self.guests):
            self.power_off(name, destroy=True)

    # What tests look at and do.

    def machines(self):
        """Name -> Google's word for its state."""
        requests = {name: each["state"]["state"] for name, each in list(self.tpu.requests.items())}
        nodes = {name: each["state"] for name, each in list(self.tpu.nodes.items())}
        return requests | nodes | {name: each["status"] for name, each in list(self.compute.instances.items())}

    def wait_for(self, *states):
        wait_until(lambda: sorted(self.machines().values()) == sorted(states), lambda: f"{states}: {self.machines()}")

    def calls(self, method):
        return [request for request in self.requests if request.id.endswith(method)]

    def before(self, method, action, times=1):
        """`action(request)` runs ahead of the next calls whose id ends in `method`, and may raise."""
        self._hooks[method, "before"] += [action] * times

    def after(self, method, action, times=1):
        """The same, between the call's effect and its reply."""
        self._hooks[method, "after"] += [action] * times

    def fail(self, method, status, reason, message="made-up failure", times=1):
        self.before(method, lambda _: _raise(Refusal(status, reason, message)), times)

    def lose_reply(self, method):
        self.after(method, lambda _: _raise(Hangup()))

    def expire_token(self):
        self._token = next(self._tokens)
        (self.lab.board / "token").write_text(self._token + "\n")

    def log_out(self):
        (self.lab.board / "token").unlink()

    def preempt(self, name, node_state="PREEMPTED", abruptly=False):
        """The notice, the time that the VM has asked for, and the shutdown. Google may also just cut the power."""
        guests = [] if abruptly else self.guests[name]
        notice = self.compute.instances.get(name, {}).get("scheduling", {}).get("preemptionNoticeDuration", {})
        for guest in guests:
            guest.preempted = True
        give_up = time.monotonic() + int(notice.get("seconds", 0))
        while time.monotonic() < give_up and any(guest.has_live_run() for guest in guests):
            time.sleep(0.1)
        self.press_power_button(name, guests)
        self.compute.end(name)
        self.tpu.end(name, node_state)
        if name in self.tpu.requests:
            self.tpu.requests[name]["state"] = {"state": "SUSPENDED"}

    def press_power_button(self, name, guests=None):
        """Returns when the power would go: once every process of a login has ended, or after 30 seconds."""
        guests = self.guests[name] if guests is None else guests
        with self.power:
            if name in self.compute.instances:
                self.compute.instances[name]["status"] = "STOPPING"
            for guest in guests:
                guest.end_logins()
            give_up = time.monotonic() + 30
            while time.monotonic() < give_up and any(guest.login_processes() for guest in guests):
                time.sleep(0.1)

    def reach_deadline(self, name):
        """As if the VM's maxRunDuration had passed."""
        assert "maxRunDuration" in self.compute.instances[name]["scheduling"]
        self.compute.end(name)

    # What the server and the APIs ask.

    def authenticate(self, token):
        guest = next((guest for guest in self._all_guests() if token == f"token-of-{guest.name}"), None)
        if not guest and token != self._token:
            raise Refusal(401, "authError", "Request had invalid authentication credentials.")
        return guest

    def allows(self, caller, method):
        return caller is None or not method.startswith(tuple(self.denied_to_machines))

    def handle(self, request):
        self.requests.append(request)
        api, resource, method = request.id.split(".")
        if request.caller and not any(scope.endswith(SCOPES[api]) for scope in request.caller.scopes):
            raise Refusal(403, "insufficientPermissions", "Request had insufficient authentication scopes.")
        if method != "testIamPermissions" and not self.allows(request.caller, request.id):
            raise Refusal(403, "forbidden", f"Required '{request.id}' permission")
        self._check_place(api, request)
        self._run_hooks(request, "before")
        reply = getattr(getattr(self, api.replace("oslogin", "compute")), f"{resource}_{method}")(request)
        self._run_hooks(request, "after")
        return reply

    def metadata(self, address, path, value=None):
        guest = next((guest for guest in self._all_guests() if guest.address == address), None)
        if guest and path == "instance/service-accounts/default/token" and guest.scopes:
            return f'{{"access_token": "token-of-{guest.name}", "expires_in": 3599, "token_type": "Bearer"}}'
        if guest and path == "instance/preempted":
            return str(guest.preempted).upper()
        if guest and path.removeprefix("instance/attributes/") in guest.metadata:
            return guest.metadata[path.removeprefix("instance/attributes/")]
        if guest and value and path.startswith("instance/guest-attributes/") and len(value) <= 2**18:
            guest.attributes[path.removeprefix("instance/guest-attributes/")] = value
            return ""
        raise not_found(path)

    def power_on(self, name, workers, gpus, metadata, scopes):
        names = [name] if workers == 1 else [f"{name}-w-{number}" for number in range(workers)]
        if name not in self.guests:
            self.guests[name] = [Guest(self, each, gpus, scopes) for each in names]
        for guest in self.guests[name]:
            guest.boot(metadata)
        return self.guests[name]

    def power_off(self, name, destroy):
        for guest in self.guests.get(name, []):
            guest.shut_down()
        for guest in self.guests.pop(name, []) if destroy else ():
            guest.host.destroy()

    def configure(self, name, metadata):
        for guest in self.guests.get(name, []):
            guest.configure(metadata)

    def import_key(self, key):
        self.os_login_keys.append(key)
        for guest in self._all_guests():
            guest.configure(guest.metadata)

    def in_background(self, work):
        def run():
            time.sleep(0.02)  # lets the reply out before its machine is shut down
            try:
                work()
            except Exception as error:
                self.complaints.append(f"the stand-in failed: {error!r}")
                raise

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        self._threads.append(thread)
        return thread

    def _check_place(self, api, request):
        project = request.path.get("project") or request.path.get("projectsId")
        zone = request.path.get("zone") or request.path.get("locationsId")
        if project and project not in self.projects:
            raise Refusal(403, "accessNotConfigured", f"The API has not been used in project {project} before.")
        if zone and zone not in self.zones:
            if api == "tpu":
                raise Refusal(403, "PERMISSION_DENIED", f"Read access to project '{project}' was denied")
            if region_of(zone) in map(region_of, self.zones):
                raise Refusal(400, "invalid", f"Invalid value for field 'zone': '{zone}'. Unknown zone.")
            raise Refusal(403, "forbidden", f"Permission denied on 'locations/{zone}' (or it may not exist).")

    def check_network(self, project, zone, card):
        network, subnetwork = (card.get(key, "").rpartition("/v1/")[2] for key in ("network", "subnetwork"))
        if not subnetwork:
            network = network or "default"
        if network and not network.startswith("projects/"):
            network = f"projects/{project}/global/networks/{network.rpartition('/')[2]}"
        usable = [each for name, own in self.networks.items() if network in ("", name) for each in own]
        field = "Invalid value for field 'resource.networkInterfaces[0]"
        if network and network not in self.networks:
            missing = "The referenced network resource cannot be found."
            raise Refusal(400, "invalid", f"{field}.network': '{network}'. {missing}")
        if subnetwork and (subnetwork not in usable or f"/{region_of(zone)}/" not in subnetwork):
            raise Refusal(400, "invalid", f"{field}.subnetwork': '{subnetwork}'. The subnetwork cannot be found.")
        if usable and not subnetwork:
            raise Refusal(400, "invalid", f"{field}'. Subnetwork should be specified for custom subnetmode network")

    def _all_guests(self):
        return [guest for guests in list(self.guests.values()) for guest in guests]

    def _run_hooks(self, request, when):
        for (method, moment), actions in list(self._hooks.items()):
            if moment == when and actions and request.id.endswith(method):
                actions.pop(0)(request)

    def _listen(self):
        """A socket of the lab's network, handed out to this process."""
        with socket.socket(socket.AF_UNIX) as door:
            door.bind(str(self.lab.board / "door"))
            door.listen()
            self.lab.switch.run(PYTHON, "-IS", "-c", LISTEN, self.lab.address, f"{BOARD}/door").check()
            with door.accept()[0] as connection:
                return socket.socket(fileno=socket.recv_fds(connection, 1, 1)[1][0])


def region_of(zone):
    return zone.rpartition("-")[0]


def _raise(error):
    raise error
