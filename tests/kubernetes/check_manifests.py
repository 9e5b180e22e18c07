"""The manifests of deploy/ under the real control plane. scripts/check-kubernetes runs this."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

from container import BIN, DEPLOY, ROOT, Container, Json
from control_plane import ControlPlane
from kubelet import Kubelets
from waiting import until

NAME = "fashion-mnist"
ARGUMENTS = '["--effective-epochs", "20", "--max-batch-size", "4096"]'
ELASTIC = '            - name: LIMBER_ELASTIC_MAX_REPLICAS\n              value: "64"\n'
SAMPLES = 6000

plane: ControlPlane
kubelets: Kubelets


def setUpModule() -> None:
    global plane, kubelets
    folder = DEPLOY.parent / "build-kubernetes/cluster"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    os.umask(0o022)
    plane = ControlPlane(folder)
    unittest.addModuleCleanup(plane.stop)
    kubelets = Kubelets(plane)
    kubelets.start()
    unittest.addModuleCleanup(kubelets.join)
    unittest.addModuleCleanup(kubelets.stopping.set)


def epochs(count: int = 1_000_000) -> dict[str, str]:
    return {ARGUMENTS: json.dumps(["--epochs", str(count), "--train-samples", str(SAMPLES)])}


def show(what: str, *seconds: float) -> None:
    print(f"\n  {what}:", *(f"{value:.1f}" for value in seconds), "s", end=" ", flush=True)


class InANamespace(unittest.TestCase):
    manifest = ""
    edits: dict[str, str] = {}

    def setUp(self) -> None:
        self.namespace = re.sub("[._]", "-", self.id().removeprefix("__main__.").lower())[:63]
        self.namespace = self.namespace.rstrip("-")
        # As a provisioner leaves it: root's, and closed to others.
        self.volume = Path(tempfile.mkdtemp(dir=plane.folder))
        self.volume.chmod(0o755)
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        plane.call(
            "POST", "/api/v1/namespaces", {"metadata": {"name": self.namespace, "labels": labels}}
        )
        spec = {
            "accessModes": ["ReadWriteMany"],
            "capacity": {"storage": "1Gi"},
            "hostPath": {"path": str(self.volume)},
            "claimRef": {"namespace": self.namespace, "name": NAME},
        }
        volume = {"metadata": {"name": self.namespace}, "spec": spec}
        plane.call("POST", "/api/v1/persistentvolumes", volume)

    def tearDown(self) -> None:
        for node in set(kubelets.lost_nodes):
            kubelets.regain(node)
        self.kubectl("delete", "deployments,jobs", "--all")
        until("the pods to go", lambda: not kubelets.running())

    def kubectl(self, *words: str, text: str = "") -> str:
        return plane.kubectl(f"--namespace={self.namespace}", *words, text=text)

    def apply(self, edits: dict[str, str] | None = None) -> None:
        text = (DEPLOY / self.manifest).read_text()
        for old, new in (self.edits | (edits or {})).items():
            self.assertIn(old, text)
            text = text.replace(old, new)
        self.kubectl("apply", "--filename=-", text=text)

    def limber(self, *words: str) -> subprocess.CompletedProcess[str]:
        """As `kubectl exec` would run it."""
        system = [
            word
            for name in ("usr", "lib", "lib64", "etc")
            for word in ("--ro-bind-try", str(ROOT / name), f"/{name}")
        ]
        return subprocess.run(
            ["bwrap", *system, "--proc", "/proc", "--dev", "/dev"]
            + ["--bind", str(self.volume), "/data", "--ro-bind", str(BIN / "limber"), "/limber"]
            + ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
            + ["setpriv", "--reuid=1000", "--regid=1000", "--clear-groups"]
            + ["/limber", *words, "/data/job"],
            capture_output=True,
            text=True,
        )

    def status(self) -> Json:
        status: Json = json.loads(self.limber("status", "--json").stdout or "{}")
        return status

    def await_training(self, replicas: int) -> None:
        steps: list[int] = []

        def has_stepped() -> bool:
            assert kubelets.is_alive()
            status = self.status()
            if status.get("state") == "running" and status["replicas"] == replicas:
                steps.append(status["step"] or 0)
            else:
                steps.clear()
            # Twice, since the first rise may be to the step of the checkpoint.
            return len(set(steps)) > 2

        until(f"training on {replicas}", has_stepped)

    def await_job(self, condition: str) -> None:
        def reached() -> set[str]:
            job = plane.call("GET", f"/apis/batch/v1/namespaces/{self.namespace}/jobs/{NAME}")
            held = {c["type"] for c in job["status"].get("conditions", []) if c["status"] == "True"}
            return held & {condition, "Complete", "Failed"}

        self.assertEqual(until(f"the Job to be {condition}", reached, 600), {condition})
        until("every container to end", lambda: not kubelets.running())

    def pods(self, role: str = "trainer") -> list[Container]:
        return [c for c in kubelets.running() if c.pod["spec"]["containers"][0]["name"] == role]

    def evict(self, containers: list[Container]) -> None:
        for container in containers:
            name = container.pod["metadata"]["name"]
            eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
            plane.call("POST", f"{container.api}/pods/{name}/eviction", eviction)
        self.await_end(containers)

    def await_end(self, containers: list[Container]) -> None:
        until("the old pods to end", lambda: not set(containers) & set(kubelets.running()))

    def preempt(self, victims: int, replicas: int) -> float:
        """Returns the seconds until the job trains at its full size again."""
        began = time.monotonic()
        self.evict(self.pods()[:victims])
        until("the replacements", lambda: len(self.pods()) == replicas)
        self.await_training(replicas)
        return time.monotonic() - began

    def logs(self) -> str:
        return "".join(log.read_text() for log in plane.folder.glob(f"pods/{self.namespace}/*/log"))

    def stop(self) -> None:
        done = self.limber("stop")
        self.assertEqual(done.returncode, 0, done.stderr)

    def finish_with_every_sample(self) -> None:
        """Of a job that has stopped."""
        count = max(map(int, re.findall(r"epoch (\d+): accuracy", self.logs())), default=0) + 3
        self.apply(epochs(count))
        self.await_job("Complete")
        self.assertIn(f'"samples": {count * SAMPLES},', self.logs())

    def complete_unchanged(self) -> None:
        self.apply()
        self.await_job("Complete")
        (accuracy,) = re.findall(r'"accuracy": ([\d.]+)', self.logs())
        self.assertGreater(float(accuracy), 0.8)

    def assert_secrets_are_private(self) -> None:
        def modes() -> list[int]:
            files = self.volume.glob("job/lease/*/roster*")
            return [file.stat().st_mode & 0o777 for file in files]

        self.assertEqual(set(until("a roster", modes)), {0o600})


class Training(InANamespace):
    manifest = "training.yaml"

    def start(self, replicas: int) -> None:
        self.edits = self.edits | {"replicas: 4": f"replicas: {replicas}"}
        self.apply(epochs())
        self.await_training(replicas)

    def end(self, failures: int = 0) -> None:
        self.stop()
        self.await_job("Suspended")
        self.assertEqual(self.status()["state"], "stopped")
        self.assertLessEqual(self.logs().count("; failure "), failures)
        self.finish_with_every_sample()

    def test_completes(self) -> None:
        self.complete_unchanged()

    def test_preemptions(self) -> None:
        # A delay that doubles would soon outlast the wait for the replacements.
        self.start(2)
        for victims in 2, 1:
            seconds = [self.preempt(victims, 2) for _ in range(10)]
            show(f"training again after evicting {victims} of 2 pods", *seconds)
        self.end()

    def test_scaling(self) -> None:
        self.start(2)
        for replicas in 4, 1, 3:
            began = time.monotonic()
            self.kubectl("scale", "deployment", NAME, f"--replicas={replicas}")
            self.await_training(replicas)
            show(f"scaling to {replicas}", time.monotonic() - began)
        until("the others to go", lambda: len(self.pods()) == 3)
        old = self.pods()
        self.kubectl("set", "env", "deployment", NAME, "LIMBER_CHECKPOINT_KEEP=4")
        self.await_end(old)
        self.await_training(3)
        old = self.pods()
        self.kubectl("delete", "deployment,job", NAME)
        self.apply(epochs() | {"replicas: 4": "replicas: 2"})
        self.await_end(old)
        self.await_training(2)
        self.end()

    def test_lost_node(self) -> None:
        self.start(3)
        node = self.pods()[0].pod["spec"]["nodeName"]
        frozen = [pod for pod in self.pods() if pod in kubelets.on(node)]
        self.assertEqual(len(frozen), 1)
        began = time.monotonic()
        kubelets.lose(node)
        until("a replacement", lambda: len(self.pods()) == 4)
        show("a pod on a lost node is replaced", time.monotonic() - began)
        self.await_training(3)
        show("training again", time.monotonic() - began)
        self.assertIn("Terminating", self.kubectl("get", "pods"))
        kubelets.regain(node)
        self.await_end(frozen)
        self.await_training(3)
        self.end(failures=1)  # The rank that wakes may find that it was taken over.

    def test_failure(self) -> None:
        self.apply({ARGUMENTS: '["--data", "/nowhere"]'})
        self.await_job("Failed")
        self.assertIn("the job has failed with code 2", self.logs())
        self.kubectl("delete", "job", NAME)
        self.finish_with_every_sample()


class TrainingWithRestarts(Training):
    edits = {ELASTIC: ""}


class Surroundings(InANamespace):
    manifest = "training.yaml"
    edits = {"replicas: 4": "replicas: 1"}

    def test_closed_volume(self) -> None:
        self.kubectl("label", "persistentvolume", self.namespace, "ignores-fs-group=")
        self.apply()
        self.await_job("Failed")
        self.assertIn("user 1000 cannot write to /data/job", self.logs())

    def test_ended_job(self) -> None:
        self.finish_with_every_sample()
        self.apply(epochs(5))
        until("the advice", lambda: "delete it and apply it again" in self.logs())
        self.kubectl("delete", "job", NAME)
        self.finish_with_every_sample()

    def test_lost_watcher(self) -> None:
        self.apply(epochs())
        self.await_training(1)
        self.evict(until("the watcher", lambda: self.pods("watcher")))
        self.assert_secrets_are_private()
        self.stop()
        # Nothing starts again while there is no watcher to remove the pods.
        self.await_job("Suspended")
        self.assertEqual(self.status()["state"], "stopped")
        self.apply(epochs())
        self.await_training(1)
        self.evict(until("the watcher", lambda: self.pods("watcher")))
        until("its replacement", lambda: self.pods("watcher"))
        self.assert_secrets_are_private()
        (trainer,) = self.pods()
        variables = Path(f"/proc/{trainer.processes()[-1]}/environ").read_text().split("\0")
        self.assertIn("OMP_NUM_THREADS=1", variables)


class ElasticJob(InANamespace):
    manifest = "elastic-job.yaml"

    def test_completes(self) -> None:
        self.complete_unchanged()

    def test_scaling_and_stop(self) -> None:
        self.apply(epochs())
        self.await_training(4)
        for replicas in 2, 3:
            size = {"completions": replicas, "parallelism": replicas}
            self.kubectl("patch", "job", NAME, "--patch", json.dumps({"spec": size}))
            self.await_training(replicas)
        self.assert_secrets_are_private()
        show("back at full size after evicting 1 of 3", *(self.preempt(1, 3) for _ in range(3)))
        self.stop()
        self.await_job("Failed")
        self.kubectl("delete", "job", NAME)
        self.finish_with_every_sample()


class IndexedJob(InANamespace):
    manifest = "indexed-job.yaml"

    def setUp(self) -> None:
        super().setUp()
        self.kubectl("create", "secret", "generic", NAME, "--from-literal=token=for-this-test")

    def test_completes(self) -> None:
        self.complete_unchanged()

    def test_resize_and_stop(self) -> None:
        self.apply(epochs())
        self.await_training(4)
        self.kubectl("delete", "job", NAME, "--cascade=foreground")
        self.assertEqual(self.pods(), [])
        self.edits = {": 4\n": ": 2\n", '"4"': '"2"'}
        self.apply(epochs())
        self.await_training(2)
        show("training again after evicting 1 of 2", *(self.preempt(1, 2) for _ in range(2)))
        self.stop()
        self.await_job("Failed")
        self.kubectl("delete", "job", NAME)
        self.finish_with_every_sample()


if __name__ == "__main__":
    unittest.main()
