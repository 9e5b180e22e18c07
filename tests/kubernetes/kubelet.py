"""A stand-in for the kubelets of a few nodes. It restarts no container, and enforces no limit."""

import signal
import threading
import time
import urllib.error
from datetime import UTC, datetime

from container import Container, Json
from control_plane import ControlPlane

NODES = [f"node{number}" for number in range(4)]


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Kubelets(threading.Thread):
    def __init__(self, plane: ControlPlane) -> None:
        super().__init__(daemon=True)
        self.plane = plane
        self.containers: dict[str, Container] = {}  # by the pod's uid
        self.lost_nodes: set[str] = set()
        self.stopping = threading.Event()
        room = {"cpu": "8", "memory": "16Gi", "pods": "50"}
        for node in NODES:
            labels = {"kubernetes.io/hostname": node}
            plane.call(
                "POST",
                "/api/v1/nodes",
                {"metadata": {"name": node, "labels": labels}, "status": {"capacity": room}},
            )

    def run(self) -> None:
        reported = 0.0
        while not self.stopping.wait(0.2):
            if time.monotonic() > reported + 2:
                reported = time.monotonic()
                self.report_nodes()
            for pod in self.plane.call("GET", "/api/v1/pods")["items"]:
                node = pod["spec"].get("nodeName")
                if node and node not in self.lost_nodes:
                    self.tend(pod)

    def lose(self, node: str) -> None:
        """Its processes freeze, with their locks and sockets, and nothing is heard of it."""
        self.lost_nodes.add(node)
        for container in self.on(node):
            container.signal(signal.SIGSTOP, everyone=True)

    def regain(self, node: str) -> None:
        for container in self.on(node):
            container.signal(signal.SIGCONT, everyone=True)
        self.lost_nodes.discard(node)

    def on(self, node: str) -> list[Container]:
        return [c for c in self.running() if c.pod["spec"]["nodeName"] == node]

    def running(self) -> list[Container]:
        return [c for c in list(self.containers.values()) if c.process.poll() is None]

    def report_nodes(self) -> None:
        ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": now()}
        for node in set(NODES) - self.lost_nodes:
            path = f"/api/v1/nodes/{node}/status"
            self.plane.call("PATCH", path, {"status": {"conditions": [ready]}})

    def tend(self, pod: Json) -> None:
        metadata = pod["metadata"]
        deadline = metadata.get("deletionTimestamp")
        container = self.containers.get(metadata["uid"])
        if pod["status"]["phase"] in ("Succeeded", "Failed"):
            if metadata.get("deletionGracePeriodSeconds"):
                self.change("DELETE", pod, "", {"gracePeriodSeconds": 0})
        elif not container and deadline:
            self.report(pod, 137)
        elif not container:
            self.containers[metadata["uid"]] = Container(self.plane, pod)
            self.report(pod, None)
        elif (code := container.process.poll()) is not None:
            self.report(pod, code)
        elif deadline and now() > deadline:
            container.signal(signal.SIGKILL)
        elif deadline and "deletionTimestamp" not in container.pod["metadata"]:
            container.pod = pod
            container.signal(signal.SIGTERM)

    def report(self, pod: Json, code: int | None) -> None:
        (spec,) = pod["spec"]["containers"]
        ended = {"terminated": {"exitCode": code, "finishedAt": now()}}
        state = {"running": {"startedAt": now()}} if code is None else ended
        status = {
            "phase": {None: "Running", 0: "Succeeded"}.get(code, "Failed"),
            "conditions": [
                {"type": "Ready", "status": str(code is None), "lastTransitionTime": now()}
            ],
            "containerStatuses": [{"name": spec["name"], "image": spec["image"], "state": state}],
        }
        self.change("PATCH", pod, "/status", {"status": status})

    def change(self, method: str, pod: Json, part: str, body: Json) -> None:
        path = "/api/v1/namespaces/{namespace}/pods/{name}".format(**pod["metadata"])
        try:
            self.plane.call(method, path + part, body)
        except urllib.error.HTTPError as error:
            if error.code != 404:
                raise RuntimeError(error.read()) from error
