"""Machines that share neither a network stack, nor /tmp, nor a home folder. Their only links are to one another."""

import os
import subprocess
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.support.services import running

ADDRESSES = {"hub": "10.213.0.1", "head": "10.213.0.2", "node": "10.213.0.3"}
# It runs in a mount namespace of its own, so these mounts are not the real machine's.
_PREPARE = """set -e
mount --bind "$0/hosts" /etc/hosts; mount --bind "$0/nsswitch.conf" /etc/nsswitch.conf
if [ "$1" != hub ]; then
  cd /; mount -t tmpfs tmpfs /tmp; export HOME=/tmp/home-of-$1 TMPDIR=/tmp RAY_TMPDIR=/tmp/$1 GLOO_SOCKET_IFNAME=eth0
  mkdir "$HOME"
  echo 'provider: {type: local}' > "$HOME/ray_bootstrap_config.yaml"
fi
shift; exec "$@"
"""


class Network:
    """The hub has the bridge, the services and the user. It alone sees the test's folder."""

    def __init__(self, folder, stack):
        self._folder, self._stack, self._prefix = folder, stack, f"rt{uuid.uuid4().hex[:6]}"
        hosts = [f"{address} {name}\n::ffff:{address} {name}\n" for name, address in ADDRESSES.items()]
        (folder / "hosts").write_text(f"127.0.0.1 localhost {os.uname().nodename}\n{''.join(hosts)}")
        (folder / "nsswitch.conf").write_text("hosts: files\npasswd: files\ngroup: files\n")
        for name, address in ADDRESSES.items():
            subprocess.run(["ip", "netns", "add", self._name(name)], check=True)
            stack.callback(self._remove, name)
            if name == "hub":
                self.ip(name, "link add eth0 type bridge")
            else:
                self.ip("hub", f"link add to-{name} master eth0 up type veth peer name eth0 netns {self._name(name)}")
            for words in ("link set lo up", f"address add {address}/24 dev eth0", "link set eth0 up"):
                self.ip(name, words)

    def ip(self, machine, words):
        subprocess.run(["ip", "-n", self._name(machine), *words.split()], check=True)

    def on(self, machine, *command):
        return [
            "ip",
            "netns",
            "exec",
            self._name(machine),
            "sh",
            "-c",
            _PREPARE,
            self._folder,
            machine,
            *map(str, command),
        ]

    def start(self, machine, label, *command, **options):
        return self._stack.enter_context(running(self.on(machine, *command), self._folder / f"{label}.log", **options))

    def run(self, *command, status=0, timeout=600):
        """On the hub."""
        done = subprocess.run(self.on("hub", *command), capture_output=True, text=True, timeout=timeout)
        assert status in (None, done.returncode), done.stdout + done.stderr
        return done

    def _name(self, machine):
        return f"{self._prefix}-{machine}"

    def kill(self, machine):
        """All that has been started in it, also what has lost its parent."""
        listed = subprocess.run(["ip", "netns", "pids", self._name(machine)], capture_output=True, text=True).stdout
        for pid in map(int, listed.split()):
            with suppress(ProcessLookupError):
                os.kill(pid, 9)

    def _remove(self, machine):
        self.kill(machine)
        subprocess.run(["ip", "netns", "delete", self._name(machine)], check=True)


@contextmanager
def network(folder: Path):
    with ExitStack() as stack:
        yield Network(folder, stack)
