"""`limber-pod train`, with plain processes for pods. LIMBER_BIN names the built programs."""

import json
import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from waiting import until

BIN = Path(os.environ["LIMBER_BIN"])
SCRIPT = Path(__file__).resolve().parents[2] / "deploy/limber-pod"
SAMPLES = 640


def example(epochs: int = 1_000_000) -> list[str]:
    return [str(BIN / "fashion_mnist"), f"--epochs={epochs}", f"--train-samples={SAMPLES}"]


class Pods(unittest.TestCase):
    def setUp(self) -> None:
        self.scratch = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.job = self.scratch / "job"
        (self.job / "pods/endings").mkdir(parents=True)  # as `limber-pod watch` does
        self.log = self.enterContext((self.scratch / "log").open("a"))

    def start(self, name: str, command: list[str], **variables: str) -> subprocess.Popen[bytes]:
        pod = subprocess.Popen(
            [sys.executable, SCRIPT, "train", *command],
            env=os.environ | {"LIMBER_DIR": str(self.job), "POD_NAME": name} | variables,
            stdout=self.log,
            stderr=self.log,
        )
        self.addCleanup(pod.wait)
        self.addCleanup(pod.terminate)
        return pod

    def remove(self, *pods: subprocess.Popen[bytes]) -> None:
        for pod in pods:
            pod.terminate()
        self.assertEqual([pod.wait() for pod in pods], [0] * len(pods))

    def output(self) -> str:
        return (self.scratch / "log").read_text()

    def await_training(self, replicas: int) -> None:
        def trains() -> bool:
            asked = subprocess.run(
                [BIN / "limber", "status", "--json", self.job], capture_output=True
            )
            status = json.loads(asked.stdout or "{}")
            return (status.get("state"), status.get("replicas")) == ("running", replicas)

        until(f"a launch of {replicas}", trains)
        epochs = self.output().count("accuracy")
        until("an epoch", lambda: self.output().count("accuracy") > epochs)

    def await_endings(self) -> list[str]:
        return until("an ending", lambda: [file.name for file in self.job.glob("pods/endings/*")])

    def come_go_stop_and_finish(self, **variables: str) -> None:
        first, second = (self.start(name, example(), **variables) for name in "ab")
        self.await_training(2)
        self.remove(first)
        self.await_training(1)
        third = self.start("c", example(), **variables)
        self.await_training(2)
        subprocess.run([BIN / "limber", "stop", self.job], check=True, capture_output=True)
        self.assertEqual(self.await_endings(), ["99"])
        self.remove(second, third)

        (self.job / "pods/endings/99").unlink()
        epochs = max(map(int, re.findall(r"epoch (\d+): accuracy", self.output()))) + 3
        self.start("d", example(epochs), **variables)
        self.assertEqual(self.await_endings(), ["0"])
        self.assertIn(f'"samples": {epochs * SAMPLES},', self.output())
        self.assertNotIn("failure", self.output())

    def test_ranks_start_again_when_pods_come_and_go(self) -> None:
        self.come_go_stop_and_finish()

    def test_elastic_ranks_train_on(self) -> None:
        self.come_go_stop_and_finish(LIMBER_ELASTIC_MAX_REPLICAS="4")
        self.assertIn("from a peer", self.output())

    def test_only_failures_use_up_attempts(self) -> None:
        runs = self.scratch / "runs"
        script = 'echo >>"$0"; set -- 75 143 7 75 7 0; shift $(($(wc -l <"$0") - 1)); exit $1'
        self.start("a", ["sh", "-c", script, str(runs)], ATTEMPTS="2")
        self.assertEqual(self.await_endings(), ["7"])
        self.assertEqual(runs.read_text(), "\n" * 5)

    def test_a_killed_container_uses_up_an_attempt(self) -> None:
        self.start("a", ["sh", "-c", "kill -KILL $PPID"]).wait()
        self.start("a", ["true"], ATTEMPTS="1")
        self.assertEqual(self.await_endings(), ["137"])

    def test_a_rank_that_ignores_a_stop_is_killed(self) -> None:
        deaf = ["sh", "-c", 'trap "" TERM; echo "of $LIMBER_REPLICAS"; exec sleep 600']
        variables = {"GRACE_SECONDS": "1", "ATTEMPTS": "1"}
        self.start("a", deaf, **variables)
        until("the rank", lambda: "of 1" in self.output())
        self.start("b", deaf, **variables)
        self.assertEqual(self.await_endings(), ["137"])
        self.assertNotIn("of 2", self.output())

    def test_a_rank_may_work_on_after_a_peer_has_finished(self) -> None:
        script = """case $LIMBER_RANK/$LIMBER_REPLICAS in
            0/2) until [ -e "$1" ]; do sleep 0.05; done; exit 0 ;;
            1/2) touch "$1"; until [ -e "$0" ]; do sleep 0.05; done
                 sleep 0.5; grep ShdPnd /proc/$$/status; exit 5 ;;
            *) exit 75 ;;
        esac"""
        files = [str(self.job / "pods/endings/0"), str(self.scratch / "started")]
        for name in "ab":
            self.start(name, ["sh", "-c", script, *files])
        until("its failure", (self.job / "pods/endings/5").exists)
        self.assertRegex(self.output(), r"ShdPnd:\s0+\n")

    def test_bad_usage(self) -> None:
        self.assertEqual(self.start("a", ["true"], ATTEMPTS="many").wait(), 2)
        self.assertIn("ATTEMPTS is 'many'", self.output())
        self.assertEqual(self.await_endings(), ["2"])
        (self.job / "pods/endings/2").unlink()
        self.start("a", ["no-such-program"])
        self.assertEqual(self.await_endings(), ["2"])
        self.assertIn("cannot run 'no-such-program'", self.output())


if __name__ == "__main__":
    unittest.main()
