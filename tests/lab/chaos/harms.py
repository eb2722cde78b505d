"""The faults that the test inflicts while the tripwire holds a process at its step."""

import shutil

from lab.power_cut import cut_power

# These mean nothing once the command has ended.
ON_THE_COMMAND = ("kill_client", "cut_link", "suspend")


class Harms:
    """A part of Chaos. Each fault is a method that is given the command, and returns whether it really did harm."""

    def kill_client(self, command):
        return command.kill()

    def cut_link(self, command):
        was_connected = command.running and any(each.name == "ssh" for each in self.client.machine.processes())
        self.client.drop_connections()
        return was_connected

    def kill_all(self, command):
        host = self._host_hit()
        if host:
            host.kill("tripwire.py")
        else:
            self.laptop.kill_offsite()
        return bool(host) or self.trap.hit.startswith(self.client.machine.name)

    def reboot(self, command):
        host = self._host_hit() or self.random.choice(self.hosts)
        self.history.append(f"  {host} reboots")
        host.reboot()
        self.client.drop_connections()
        return True

    def power_cut(self, command):
        """A reboot that also loses writes. Only for hosts whose disk is their own."""
        host = self._host_hit() or self.random.choice(self.hosts)
        lost = cut_power(host)
        self.history.append(f"  {host} loses {[path.partition('/alice/')[2] for path in lost]}")
        host.power_on()
        self.client.drop_connections()
        self.fired["reboot"] += not lost
        return bool(lost)

    def stop_scheduler(self, command):
        self.cluster.stop_controller()
        self.trap.disarm()
        self.laptop.run("ps")
        self.cluster.start_controller()
        return True

    def cancel_hold(self, command):
        was_there = self.cluster.sh("squeue --noheader --name=dev").check().stdout
        self.cluster.sh("scancel --name=dev").check()
        return bool(was_there)

    def suspend(self, command):
        """Meanwhile jobs may end, the hosts may hang up, and the user may act from another laptop."""
        with self.laptop.frozen():
            was_running = command.running
            self.trap.disarm()
            self._await_quiet()
            for run in self.runs.values():
                if self.random.random() < 0.3:
                    self.witness.let_finish(run)
            if self.runs:
                self._act_elsewhere(self.random.choice(sorted(self.runs)))
            if self.random.random() < 0.5:
                for host in self.hosts:
                    host.drop_connections()
            self._await_quiet()
        return was_running

    def _act_elsewhere(self, name):
        if not self.other_client:
            self.other_client = self._new_client()
        words = self.random.choice([["ps"], ["stop", name], ["resume", name, "-d"]])
        self._expect(words[0], name)
        result = self.other_client.run(*words)
        self.history.append(f"  meanwhile {words}: status {result.status} {result.stderr[-300:]!r}")
        self._check_explained(result)
        if words[0] == "resume" and self._action == ("finish", name):  # the frozen `wait` may see only the new attempt
            self.witness.let_finish({**self.runs[name], "attempt": self.runs[name]["attempt"] + 1})

    def _new_client(self):
        other = self.lab.client()
        shutil.copytree(self.client.home / ".config", other.home / ".config", dirs_exist_ok=True)
        other.env = self.client.env | other.env
        return other

    def _host_hit(self):
        return next((host for host in self.hosts if host.name == self.trap.hit.split()[0]), None)
