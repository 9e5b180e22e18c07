"""Trains GPT-2 through a preemption and a change of replicas, and checks it against the CPU.

It needs only this file and the programs limber and gpt2, so scripts/gpu-check can carry it.
"""

import argparse
import array
import filecmp
import json
import math
import os
import random
import signal
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

STOPPED = 143
LOSS_TOLERANCE = 1e-4
# Rounding differs with the split of a batch, and more so in bf16.
RESUMED_LOSS_TOLERANCE = {"cpu": 1e-3, "cuda": 5e-2}
NO_DROPOUT = {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}
# Large weights, so that a slip in the maths moves the loss.
TINY = {"vocab_size": 211, "n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 2}
TINY |= {"initializer_range": 0.3, "bos_token_id": 0, "eos_token_id": 0}


@dataclass(frozen=True)
class Training:
    bin: Path
    model: Path
    tokens: Path
    sequence_length: int
    epochs: int
    batch_size: int = 4
    learning_rate: float = 1e-4
    device: str = "cpu"

    def command(self, *more: object) -> list[str]:
        words = [self.bin / "gpt2"]
        for name, value in vars(self).items():
            if name != "bin":
                words += ["--" + name.replace("_", "-"), value]
        return [str(word) for word in (*words, *more)]

    def job(self, replicas: int, directory: Path, *more: object) -> list[str]:
        launcher = [self.bin / "limber", "run", "-n", replicas, "--dir", directory, "--"]
        return [*map(str, launcher), *self.command(*more)]

    def count_sequences(self) -> int:
        return (self.tokens.stat().st_size // 2 - 1) // self.sequence_length


def expect(holds: bool, claim: str) -> None:
    if not holds:
        raise AssertionError(f"not so: {claim}")
    print(f"ok: {claim}", flush=True)


def expect_close(ours: float, theirs: float, claim: str, tolerance: float = LOSS_TOLERANCE) -> None:
    expect(abs(ours - theirs) <= tolerance, f"{claim} ({ours:.7f} and {theirs:.7f})")


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode != 0:
        raise AssertionError(f"{done.args} exited with {done.returncode}:\n{done.stderr}")
    return done.stdout


def last_line(output: str) -> dict[str, Any]:
    return json.loads(output.splitlines()[-1])


def write_tokens(path: Path, count: int, vocab_size: int) -> None:
    """By Zipf's law, which gives a model something to learn, and with the largest token too."""
    draw = random.Random(0).random
    tokens = [vocab_size - 1, *(int(vocab_size ** draw()) - 1 for _ in range(count - 1))]
    path.write_bytes(array.array("H", tokens).tobytes())


def preempt_after_first_step(command: list[str]) -> bool:
    """False if the job finished before the signal came."""
    with tempfile.TemporaryFile("w+") as errors:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as job:
            if any(line.startswith("step 1:") for line in job.stdout):
                job.send_signal(signal.SIGTERM)
            finished = '{"steps"' in job.stdout.read()
        errors.seek(0)
        if not finished and job.returncode != STOPPED:
            raise AssertionError(f"{command} exited with {job.returncode}:\n{errors.read()}")
    return not finished


def inspect(training: Training, directory: Path) -> dict[str, Any]:
    return json.loads(run(training.bin / "limber", "inspect", directory, "--json"))


def steps_of(training: Training) -> int:
    return training.epochs * math.ceil(training.count_sequences() / training.batch_size)


def start_and_preempt(training: Training, replicas: int, scratch: Path) -> tuple[Training, Path]:
    """A short job can outrun the signal on a busy machine; then it tries a longer one."""
    for attempt in range(4):
        directory = scratch / f"job-{attempt}"
        if preempt_after_first_step(training.job(replicas, directory)):
            step, steps = inspect(training, directory)["step"], steps_of(training)
            if step < steps:
                expect(step > 0, f"SIGTERM stops the job at step {step} of {steps}")
                return training, directory
        training = replace(training, epochs=4 * training.epochs)
    raise AssertionError("every job finished before SIGTERM reached it")


def check_export(training: Training, directory: Path, output: Path) -> None:
    file = directory / "exported.safetensors"
    run(training.bin / "limber", "export", directory, "--state", "model", "--output", file)
    same = filecmp.cmp(file, output / "model.safetensors", shallow=False)
    expect(same, "limber export gives the output's weights")


def check(
    training: Training, before: int, after: int, scratch: Path, reference: Callable[[Path], float]
) -> None:
    """`reference` gives the loss of a model's folder, found in another way."""
    evaluation = replace(training, epochs=0).job(after, scratch / "evaluation")
    first = last_line(run(*evaluation))["loss"]
    expect_close(first, reference(training.model), "the first loss is the reference's")

    training, directory = start_and_preempt(training, before, scratch)
    output = scratch / "output"
    printed = run(*training.job(after, directory, "--output", output))
    last = last_line(printed)
    counts = last["steps"], inspect(training, directory)["samples"]
    wanted = steps_of(training), training.epochs * training.count_sequences()
    expect("step 1:" not in printed, f"it goes on, from {before} replicas to {after}")
    expect(counts == wanted, f"its steps and samples, {counts}, are {wanted}")
    expect(last["loss"] < first, f"the loss falls from {first:.4f} to {last['loss']:.4f}")
    expect_close(last["loss"], reference(output), "the reference gets the output's loss")
    check_export(training, directory, output)

    config = json.loads((training.model / "config.json").read_text())
    if all(config.get(name) == 0 for name in NO_DROPOUT):  # its masks follow the split
        unbroken = last_line(run(*training.command()))["loss"]
        tolerance = RESUMED_LOSS_TOLERANCE[training.device]
        expect_close(last["loss"], unbroken, "an unbroken run ends at the same loss", tolerance)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bin", type=Path, help="the folder that holds limber and gpt2")
    parser.add_argument("size", choices=["tiny", "small"])
    parser.add_argument("before", type=int, help="replicas until the preemption")
    parser.add_argument("after", type=int)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    config, length, rate = (TINY, 24, 3e-3) if args.size == "tiny" else ({}, 128, 1e-4)

    os.environ.pop("LIMBER_DIR", None)
    with tempfile.TemporaryDirectory(prefix="limber-gpt2-") as name:
        scratch = Path(name)
        model, tokens = scratch / "model", scratch / "tokens.bin"
        (scratch / "config").mkdir()
        (scratch / "config/config.json").write_text(json.dumps(config | NO_DROPOUT))
        write_tokens(tokens, 24 * length + 1, config.get("vocab_size", 50257))
        evaluation = Training(args.bin.resolve(), scratch / "config", tokens, length, epochs=0)
        run(*evaluation.command("--output", model))

        def loss_on_cpu(folder: Path) -> float:
            return last_line(run(*replace(evaluation, model=folder).command()))["loss"]

        training = replace(
            evaluation, model=model, epochs=4, batch_size=8, learning_rate=rate, device=args.device
        )
        check(training, args.before, args.after, scratch, loss_on_cpu)


if __name__ == "__main__":
    main()
