"""usage: across_clients.py [MOUNT...], inside the guest of scripts/check-nfs.

Takes jobs through their lives on two hosts, first on a local disk and then on each kind of mount.
It fails if anything goes wrong, or takes over 2 s longer than on the local disk.
"""

import itertools
import json
import os
import signal
import subprocess
import sys
import time
import traceback
import uuid
from contextlib import contextmanager
from pathlib import Path

LIMBER = "/srv/limber"
TRAINER = ["/srv/ledger_trainer", "samples=128", "epochs=1000000", "step_us=50000"]
SHARED = Path("/mnt/shared")
EXPORTS = Path("/mnt/export")
RESTART, STOPPED = 75, 143
PATIENCE_SECONDS = 70
ALLOWANCE_SECONDS = 2

# The disk, and the mount's options.
MOUNTS = {
    "local": ("fine", None),
    "v4.2": ("fine", "vers=4.2"),
    "v3": ("fine", "vers=3"),
    "v3-coarse": ("coarse", "vers=3"),
    "v3-nolock": ("fine", "vers=3,nolock"),
}

numbers = itertools.count()
addresses = itertools.count(2)


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)


class Process:
    def __init__(self, command, variables):
        self.log = Path(f"/tmp/{next(numbers)}.log")
        self.title = " ".join(map(str, command))
        with self.log.open("w") as log:
            self.child = subprocess.Popen(
                command, stdout=log, stderr=log, env=os.environ | variables, start_new_session=True
            )

    def output(self):
        return self.log.read_text()

    def send(self, number):
        if self.child.poll() is None:
            os.killpg(self.child.pid, number)

    def says(self, text, after=0):
        def said():
            ended = self.child.poll() is not None
            found = text in self.output()[after:]
            assert found or not ended, f"it ended without saying {text!r}"
            return found

        wait_until(said, repr(text))

    def trains(self):
        self.says("audited", after=len(self.output()))

    def exits(self, code):
        wait_until(lambda: self.child.poll() is not None, "an exit")
        assert self.child.returncode == code, f"exit {self.child.returncode}, not {code}"
        return self.output()


class Host:
    """With its own name and server address, it is a client of its own, with its own caches."""

    def __init__(self, disk, options):
        number = next(numbers)
        script = f"hostname host{number}; "
        if options:
            boot_id = Path(f"/tmp/boot{number}")
            boot_id.write_text(f"{uuid.uuid4()}\n")
            hosts = Path(f"/tmp/hosts{number}")
            hosts.write_text(f"127.0.0.{next(addresses)} server\n")
            export = f"/{disk}" if "vers=4" in options else EXPORTS / disk
            script += f"mount --bind {boot_id} /proc/sys/kernel/random/boot_id; "
            script += f"mount --bind {hosts} /etc/hosts; "
            script += f"mount.nfs server:{export} {SHARED} -o {options},nosharecache; "
            script += f"flock {SHARED}/ready true; "  # outwaits a new server's grace period
        else:
            script += f"mount --bind {EXPORTS / disk} {SHARED}; "
        command = ["unshare", "--mount", "--uts", "sh", "-ec", f"{script} echo; exec cat"]
        self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.holder.stdout.readline(), "the mount failed"
        self.enter = ["nsenter", "--mount", "--uts", "--target", str(self.holder.pid)]


class Job:
    def __init__(self, disk, times):
        name = f"runs{next(numbers)}/job"
        self.directory = SHARED / name
        self.on_server = EXPORTS / disk / name
        self.times = times
        self.processes = []

    def start(self, host, command, **settings):
        variables = {f"LIMBER_{name.upper()}": str(value) for name, value in settings.items()}
        self.processes.append(Process([*host.enter, *command], variables))
        return self.processes[-1]

    def rank(self, host, rank=0, replicas=1, **settings):
        settings = {"dir": self.directory} | settings
        return self.start(host, TRAINER, rank=rank, replicas=replicas, **settings)

    def ranks(self, hosts, **settings):
        ranks = [self.rank(host, rank, len(hosts), **settings) for rank, host in enumerate(hosts)]
        ranks[0].trains()
        return ranks

    def limber(self, host, subcommand, *more, code=0):
        return self.start(host, [LIMBER, subcommand, self.directory, *more]).exits(code)

    def status(self, host):
        return json.loads(self.limber(host, "status", "--json"))

    def checkpoints(self):
        return {path.name for path in self.on_server.glob("checkpoints/gen-*")}

    @contextmanager
    def timed(self, name):
        began = time.monotonic()
        yield
        self.times[name] = time.monotonic() - began


def start_and_stop(job, a, b):
    job.limber(b, "status", code=2)  # b now remembers that there is no such directory
    second = job.rank(b, 1, 2)
    time.sleep(1)
    with job.timed("start"):
        first = job.rank(a, 0, 2)
        first.trains()
    with job.timed("status"):
        assert job.status(b)["state"] == "running"
    assert "in use" in job.rank(b).exits(2)
    with job.timed("stop"):
        job.limber(b, "stop")
        first.exits(STOPPED)
        second.exits(STOPPED)
    assert job.status(b)["state"] == "stopped"


def rescue(job, a, b):
    ranks = job.ranks([a, a, b, b])
    with job.timed("rescue"):
        ranks[0].send(signal.SIGKILL)
        for rank in ranks[1:]:
            rank.exits(RESTART)
    assert len(job.checkpoints()) == 1, f"the survivors saved {job.checkpoints()}"


def relaunch(job, a, b):
    for rank in job.ranks([a, a]):
        rank.send(signal.SIGKILL)
    with job.timed("relaunch"):
        job.rank(b).trains()


def takeover(job, a, b):
    (old,) = job.ranks([a], checkpoint_every_steps=1)

    def freeze_in_a_save():
        if not list(job.on_server.glob("lease/1/save-*/**/draft")):
            return False
        old.send(signal.SIGSTOP)
        time.sleep(0.1)
        frozen = list(job.on_server.glob("lease/1/save-*/**/draft"))
        if not frozen:
            old.send(signal.SIGCONT)
        return frozen

    wait_until(freeze_in_a_save, "a save")
    before = job.checkpoints()
    with job.timed("takeover"):
        new = job.rank(b, timeout_heartbeat=1)
        new.trains()
    old.send(signal.SIGCONT)
    assert "a later launch" in old.exits(1)
    assert job.checkpoints() == before, "the old launch published or pruned"
    new.trains()


def resize(job, a, b):
    options = ["-n", "1", "--min-replicas", "1", "--max-replicas", "2"]
    run = job.start(a, [LIMBER, "run", "--dir", job.directory, *options, "--", *TRAINER])
    run.trains()
    with job.timed("resize"):
        job.limber(b, "resize", "2")
    wait_until(lambda: job.status(b)["replicas"] == 2, "two replicas")
    job.limber(b, "stop")
    run.exits(STOPPED)


def join_and_lose(job, a, b):
    elastic = {"elastic_min_replicas": 1, "elastic_max_replicas": 2}
    (first,) = job.ranks([a], **elastic)
    with job.timed("join"):
        second = job.rank(b, 1, **elastic)
        second.says("from a peer")
        first.trains()
    for rank in range(2, 6):  # each change replaces and removes files that the other host reads
        second.send(signal.SIGTERM)
        second.exits(STOPPED)
        second = job.rank(b, rank, **elastic)
        second.says("from a peer")
        first.trains()
    with job.timed("lose a rank"):
        first.send(signal.SIGKILL)
        second.trains()
    job.limber(a, "stop")
    second.exits(STOPPED)


def read_while_it_prunes(job, a, b):
    (source,) = job.ranks([a], checkpoint_every_steps=2, checkpoint_keep=1)
    wait_until(job.checkpoints, "a checkpoint")
    for _ in range(3):
        assert "damaged" not in job.limber(b, "inspect")
    job.limber(b, "report")
    with job.timed("init.from"):
        copy = job.start(
            b,
            [TRAINER[0], "samples=128", "epochs=0"],
            init_from=job.directory,
            dir=f"{job.directory}2",
        )
        copy.exits(0)
    source.trains()


SCENARIOS = [
    start_and_stop,
    rescue,
    relaunch,
    takeover,
    resize,
    join_and_lose,
    read_while_it_prunes,
]


def try_mount(name, times):
    disk, options = MOUNTS[name]
    hosts = [Host(disk, options), Host(disk, options)]
    if name == "v4.2":
        assert len(os.listdir("/proc/fs/nfsd/clients")) == 2, "the server sees one client"
    passed = True
    for scenario in SCENARIOS:
        job = Job(disk, times)
        try:
            scenario(job, *hosts)
        except AssertionError:
            passed = False
            print(f"FAILED: {scenario.__name__} on {name}\n{traceback.format_exc()}")
            for process in job.processes:
                lines = [line for line in process.output().splitlines() if "audited" not in line]
                print(f"$ {process.title}", *lines[-8:], sep="\n  ")
        for process in job.processes:
            process.send(signal.SIGKILL)
            process.child.wait()
    return passed


def main():
    print("Linux", os.uname().release)
    for program in ([LIMBER, "--help"], [TRAINER[0], "epochs=0"]):  # loads their libraries
        subprocess.run(program, capture_output=True, check=True)
    passed = True
    times = {name: {} for name in ["local", *(sys.argv[1:] or MOUNTS)]}
    for name, own in times.items():
        passed &= try_mount(name, own)
        print(f"{name}:", ", ".join(f"{what} {seconds:.2f} s" for what, seconds in own.items()))
        for what, seconds in own.items():
            if seconds > times["local"].get(what, seconds) + ALLOWANCE_SECONDS:
                passed = False
                print(f"FAILED: {what} is slow on {name}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
