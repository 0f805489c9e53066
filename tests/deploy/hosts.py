"""Test hosts on one machine: network namespaces on a bridge, with no route out, and boxes to run programs in."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.deploy.tools import CHECKOUT, run, tool

BRIDGE = "192.0.2.1"  # of a range that is reserved for documentation
# What a box must see of this machine in order to run Python, and to run the project as it is installed here.
PYTHON = {sys.base_prefix: sys.base_prefix} if not sys.base_prefix.startswith("/usr") else {}
PROJECT = {str(CHECKOUT): CHECKOUT, sys.prefix: sys.prefix}


def require_namespaces():
    if sys.platform != "linux" or os.geteuid() != 0:
        pytest.skip("test hosts need root on Linux")
    if subprocess.run([tool("bwrap"), "--unshare-net", "--unshare-pid", "--bind", "/", "/", "true"]).returncode:
        pytest.skip("this machine does not let root make namespaces")


class Network(ExitStack):
    """A bridge in a namespace of its own. Nothing of it outlives this process."""

    def __init__(self):
        super().__init__()
        self.pid, self.enter = self.namespace()
        self.ip("link add bridge0 type bridge", f"address add {BRIDGE}/24 dev bridge0", "link set bridge0 up")

    def namespace(self):
        """A new namespace's holder, and the command prefix that runs a command in it."""
        holder = subprocess.Popen(
            [tool("unshare"), "--net", "sh", "-c", f"{tool('ip')} link set lo up && echo && exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.enter_context(holder)
        assert holder.stdout.readline(), "no network namespace was made"
        return holder.pid, [tool("nsenter"), f"--net=/proc/{holder.pid}/ns/net"]

    def ip(self, *lines, enter=None):
        run(*(enter or self.enter), tool("ip"), "-batch", "-", input="\n".join(lines))

    def fetches(self, url):
        curl = [tool("curl"), "--silent", "--fail", "--insecure", "--noproxy", "*", "--max-time", "5", url]
        return subprocess.run([*self.enter, *curl], stdout=subprocess.DEVNULL).returncode == 0


class Host:
    def __init__(self, network, name, address):
        self.network, self.name, self.address = network, name, address
        pid, self.enter = network.namespace()
        self.port = f"port{pid}"
        network.ip(f"link add {self.port} type veth peer name eth0 netns {pid}", f"link set {self.port} master bridge0")
        network.ip(f"address add {address}/24 dev eth0", "link set eth0 up", enter=self.enter)
        self.plug(True)

    def plug(self, connected):
        self.network.ip(f"link set {self.port} {'up' if connected else 'down'}")


def make_root(root, users=()):
    """A file system's root around this machine's /usr, with no name server. `users` are lines of /etc/passwd."""
    for folder, mode in (("", 0o755), ("etc/profile.d", 0o755), ("root", 0o755), ("tmp", 0o1777)):
        (root / folder).mkdir(parents=True, exist_ok=True)
        (root / folder).chmod(mode)
    for name in ("bin", "sbin", "lib", "lib64"):
        if Path("/usr", name).exists() and not (root / name).is_symlink():
            (root / name).symlink_to(f"usr/{name}")
    files = {
        "passwd": "\n".join(["root:*:0:0::/root:/bin/bash", *users]),
        "group": "root:*:0:",
        "hosts": "127.0.0.1 localhost",
        "nsswitch.conf": "hosts: files",
        "resolv.conf": "nameserver 127.0.0.1",
    }
    for name, text in files.items():
        (root / "etc" / name).write_text(text + "\n")
    return root


def boxed(root, command, *, host=None, env=(), read=(), write=(), user=None, cwd="/", read_only=False):
    """The arguments that run `command` as the first process of a PID namespace, on `host` or on no network at all.

    `read` and `write` map the box's paths to this machine's. `user` is (uid, gid).
    """
    words = [*host.enter, tool("bwrap"), "--hostname", host.name] if host else [tool("bwrap"), "--unshare-net"]
    words += ["--unshare-pid", "--unshare-ipc", "--unshare-uts", "--as-pid-1", "--die-with-parent", "--new-session"]
    words += ["--bind", root, "/", "--proc", "/proc", "--dev", "/dev", "--perms", "1777", "--tmpfs", "/dev/shm"]
    system = {path: path for path in ("/usr", "/sys", "/etc/alternatives", "/etc/ld.so.cache")}
    mounts = [(inside, "--ro-bind", outside) for inside, outside in (system | PYTHON | dict(read)).items()]
    mounts += [(inside, "--bind", outside) for inside, outside in dict(write).items()]
    for inside, how, outside in sorted(mounts):  # a folder before what lies in it
        words += ["--perms", "0755", "--dir", Path(inside).parent, how, outside, inside]
    words += ["--remount-ro", "/"] if read_only else []
    words += ["--chdir", cwd, "--clearenv"]
    for name, value in ({"PATH": "/usr/bin:/usr/sbin", "HOME": "/root"} | dict(env)).items():
        words += ["--setenv", name, value]
    if user:
        words += [tool("setpriv"), f"--reuid={user[0]}", f"--regid={user[1]}", "--clear-groups", "--pdeathsig=keep"]
    return [str(word) for word in (*words, *command)]


class Box:
    """A running `boxed` command. When its first process ends, so do all the others."""

    def __init__(self, words, log):
        self.log_path = log
        with log.open("ab") as output:
            self.process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=output, stderr=output)

    def processes(self):
        """Those that live, the first one first."""
        found = []
        with suppress(psutil.NoSuchProcess):
            for process in psutil.Process(self.process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    found += [process] if process.status() != psutil.STATUS_ZOMBIE else []
        return found

    def signal(self, number):
        if self.process.poll() is None:
            for first in psutil.Process(self.process.pid).children():
                first.send_signal(number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.process.kill()
        self.process.wait()

    def log(self):
        return f"--- {self.log_path}\n{self.log_path.read_text(errors='replace')[-4000:]}"
