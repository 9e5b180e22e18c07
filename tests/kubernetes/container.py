"""A pod's one container: its own files, processes and host name, run as the pod's user."""

import base64
import contextlib
import json
import os
import re
import signal
import subprocess
from pathlib import Path
from typing import Any

from control_plane import HOST, PORT, ControlPlane

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"
ROOT = Path(os.environ.get("LIMBER_IMAGE", "/"))
BIN = Path(os.environ.get("LIMBER_BIN", ROOT / "usr/local/bin"))

Json = dict[str, Any]


def instruction(name: str) -> str:
    return str(re.findall(rf"^{name} (.*)", (DEPLOY / "Dockerfile").read_text(), re.M)[-1])


def image_mounts() -> list[str]:
    words = ["--proc", "/proc", "--dev", "/dev", "--perms", "1777", "--tmpfs", "/dev/shm"]
    for name in "usr", "etc", "bin", "lib", "lib64":
        words += ["--ro-bind-try", str(ROOT / name), f"/{name}"]
    if "LIMBER_IMAGE" not in os.environ:
        words += ["--tmpfs", "/usr/local/bin"]
        for program in BIN / "fashion_mnist", DEPLOY / "limber-pod":
            words += ["--ro-bind", str(program), f"/usr/local/bin/{program.name}"]
    return words


def give_to_group(volume: Path, security: Json) -> None:
    """What the kubelet does for fsGroup, on the volumes that support it."""
    group, root = security["fsGroup"], volume.stat()
    matches = root.st_gid == group and root.st_mode & 0o2770 == 0o2770
    if matches and security.get("fsGroupChangePolicy") == "OnRootMismatch":
        return
    for folder, _, names in os.walk(volume):
        for path in Path(folder), *(Path(folder, name) for name in names):
            with contextlib.suppress(FileNotFoundError):
                os.chown(path, -1, group)
                path.chmod(path.stat().st_mode | (0o2770 if path.is_dir() else 0o660))


class Container:
    def __init__(self, plane: ControlPlane, pod: Json) -> None:
        self.plane, self.pod = plane, pod
        self.api = f"/api/v1/namespaces/{pod['metadata']['namespace']}"
        self.folder: Path = (
            plane.folder / "pods" / pod["metadata"]["namespace"] / pod["metadata"]["name"]
        )
        self.folder.mkdir(parents=True)
        (spec,) = pod["spec"]["containers"]
        security = pod["spec"]["securityContext"]
        user, group = instruction("USER").split(":")
        variables = {variable["name"]: self.value(variable, spec) for variable in spec["env"]}
        command = (
            ["bwrap", "--unshare-pid", "--as-pid-1", "--unshare-uts", "--hostname"]
            + [pod["spec"].get("hostname", pod["metadata"]["name"])]
            + ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", *image_mounts()]
            + ["--ro-bind", str(self.hosts_file()), "/etc/hosts"]
            + [word for mount in spec["volumeMounts"] for word in self.mount(mount)]
            + ["setpriv", f"--reuid={security.get('runAsUser', user)}"]
            + [f"--regid={security.get('runAsGroup', group)}", f"--groups={security['fsGroup']}"]
            + (spec.get("command") or json.loads(instruction("ENTRYPOINT")))
            + spec.get("args", [])
        )
        variables |= {"KUBERNETES_SERVICE_HOST": HOST, "KUBERNETES_SERVICE_PORT": str(PORT)}
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                command,
                env=variables | {"PATH": "/usr/local/bin:/usr/bin"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
            )

    def value(self, variable: Json, spec: Json) -> str:
        match variable.get("valueFrom"):
            case None:
                return str(variable["value"])
            case {"fieldRef": {"fieldPath": path}}:
                _, field, *key = path.removesuffix("']").replace(".", "['", 1).split("['")
                value = self.pod["metadata"][field]
                return str(value[key[0]] if key else value)
            case {"resourceFieldRef": {"resource": "requests.cpu"}}:
                return str(int(spec["resources"]["requests"]["cpu"]))
            case {"secretKeyRef": {"name": name, "key": key}}:
                secret = self.plane.call("GET", f"{self.api}/secrets/{name}")
                return base64.b64decode(secret["data"][key]).decode()
        raise NotImplementedError(variable)

    def hosts_file(self) -> Path:
        names = ["localhost"]
        if service := self.pod["spec"].get("subdomain"):
            self.plane.call("GET", f"{self.api}/services/{service}")
            names.append(f"{self.pod['metadata']['labels']['job-name']}-0.{service}")
        (self.folder / "hosts").write_text(f"{HOST} {' '.join(names)}\n")
        return self.folder / "hosts"

    def mount(self, mount: Json) -> list[str]:
        (volume,) = (v for v in self.pod["spec"]["volumes"] if v["name"] == mount["name"])
        source = self.account() if "projected" in volume else self.claimed(volume)
        parents = reversed(Path(mount["mountPath"]).parents[:-1])
        words = [word for parent in parents for word in ("--dir", str(parent))]
        return [*words, "--bind", str(source), mount["mountPath"]]

    def claimed(self, volume: Json) -> Path:
        name = volume["persistentVolumeClaim"]["claimName"]
        claim = self.plane.call("GET", f"{self.api}/persistentvolumeclaims/{name}")
        bound = self.plane.call("GET", f"/api/v1/persistentvolumes/{claim['spec']['volumeName']}")
        folder = Path(bound["spec"]["hostPath"]["path"])
        if "ignores-fs-group" not in bound["metadata"].get("labels", {}):
            give_to_group(folder, self.pod["spec"]["securityContext"])
        return folder

    def account(self) -> Path:
        path = f"{self.api}/serviceaccounts/{self.pod['spec']['serviceAccountName']}/token"
        folder = self.folder / "account"
        folder.mkdir()
        (folder / "token").write_text(self.plane.call("POST", path, {})["status"]["token"])
        (folder / "namespace").write_text(self.pod["metadata"]["namespace"])
        (folder / "ca.crt").write_text(self.plane.certificate.read_text())
        return folder

    def processes(self) -> list[int]:
        """Its PID 1 first."""
        found = [self.process.pid]
        for pid in found:
            with contextlib.suppress(OSError):
                found += map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
        return found[1:]

    def signal(self, number: signal.Signals, everyone: bool = False) -> None:
        for pid in self.processes()[: None if everyone else 1]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
