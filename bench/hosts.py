"""Hosts in network namespaces of their own, joined by a bridge. Host n is at 10.0.0.n."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn

SHAPE = "tbf rate 1gbit burst 128kb latency 20ms"
SKIPPED = 77  # to CTest


def lack(what: str) -> NoReturn:
    print(f"this benchmark needs {what}", file=sys.stderr)
    sys.exit(1 if os.environ.get("LIMBER_REQUIRE_TOOLS") == "1" else SKIPPED)


@contextmanager
def hold(inside: list[str], *namespaces: str) -> Iterator[int]:
    """A process that holds new namespaces for as long as its standard input is open."""
    with subprocess.Popen(
        [*inside, "unshare", *namespaces, "sh", "-c", "echo; exec cat"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as holder:
        assert holder.stdout is not None
        if not holder.stdout.readline():
            lack("root or user namespaces, to make its hosts")
        yield holder.pid


def on(holder: int) -> list[str]:
    user = ["--user", "--preserve-credentials"] if os.geteuid() else []
    return ["nsenter", f"--target={holder}", "--net", "--uts", *user]


def run(holder: int, command: str) -> None:
    subprocess.run([*on(holder), *command.split()], check=True)


@contextmanager
def hosts(count: int, *, shaped: bool) -> Iterator[list[int]]:
    """The hosts' holders. `shaped` limits what each sends to 1 Gbit/s."""
    os.environ["PATH"] += ":/usr/sbin"
    if not shutil.which("tc"):
        lack("iproute2")
    with ExitStack() as stack:
        user = ["--map-root-user"] if os.geteuid() else []
        switch = stack.enter_context(hold([], "--net", "--uts", *user))
        run(switch, "ip link add bridge0 up type bridge")
        holders = [stack.enter_context(hold(on(switch), "--net", "--uts")) for _ in range(count)]
        for number, holder in enumerate(holders, start=1):
            run(switch, f"ip link add port{number} type veth peer eth0 netns {holder}")
            run(switch, f"ip link set port{number} master bridge0 up")
            run(holder, f"hostname host{number}")
            run(holder, "ip link set lo up")
            run(holder, f"ip address add 10.0.0.{number}/24 dev eth0")
            run(holder, "ip link set eth0 up")
            if shaped:
                run(holder, f"tc qdisc add dev eth0 root {SHAPE}")
        yield holders
