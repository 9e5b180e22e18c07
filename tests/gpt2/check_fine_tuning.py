#!/usr/bin/env python3
"""Fine-tunes GPT-2 with a preemption and a change of replicas, and checks it with transformers.

It needs only this file, the programs limber and gpt2, and a Python with torch, transformers,
safetensors and numpy. It downloads nothing.
"""

import argparse
import array
import json
import math
import os
import random
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

STOPPED = 143
LOSS_TOLERANCE = 1e-4
# Rounding differs with the split of a batch, and more so in bf16.
RESUMED_LOSS_TOLERANCE = {"cpu": 1e-3, "cuda": 5e-2}
NO_DROPOUT = {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}
# Large weights, so that a slip in the maths moves the loss.
TINY = {"vocab_size": 211, "n_positions": 32, "n_embd": 32, "n_layer": 2, "n_head": 2}
TINY |= {"initializer_range": 0.3, "bos_token_id": 0, "eos_token_id": 0}

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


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

    def sequences(self) -> torch.Tensor:
        tokens = torch.tensor(array.array("H", self.tokens.read_bytes()).tolist())
        return tokens.unfold(0, self.sequence_length + 1, self.sequence_length)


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


def random_model(**config: object) -> transformers.GPT2LMHeadModel:
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**config))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # the library starts these at 0 or 1, which would hide them
                parameter += model.config.initializer_range * torch.randn_like(parameter)
    return model


def find_model(name: str, scratch: Path) -> Path:
    if name not in ("tiny", "small"):
        return Path(name).resolve(strict=True)
    random_model(**NO_DROPOUT, **(TINY if name == "tiny" else {})).save_pretrained(scratch)
    return scratch


def write_tokens(path: Path, count: int, vocab_size: int) -> None:
    """By Zipf's law, which gives a model something to learn, and with the largest token too."""
    draw = random.Random(0).random
    tokens = [vocab_size - 1, *(int(vocab_size ** draw()) - 1 for _ in range(count - 1))]
    path.write_bytes(array.array("H", tokens).tobytes())


def loss_of(model: transformers.GPT2LMHeadModel, sequences: torch.Tensor) -> torch.Tensor:
    logits = model(sequences[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), sequences[:, 1:].flatten())


@torch.no_grad()
def library_loss(folder: Path, training: Training, **options: object) -> float:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    if any(report.values()):
        raise AssertionError(f"{folder} does not load cleanly: {report}")
    model.to(training.device).eval()
    sequences = training.sequences().to(training.device)
    return sum(loss_of(model, row[None]).item() for row in sequences) / len(sequences)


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
    return training.epochs * math.ceil(len(training.sequences()) / training.batch_size)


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
    exported = safetensors.torch.load_file(file)
    written = safetensors.torch.load_file(output / "model.safetensors")
    same = exported.keys() == written.keys() and all(exported[k].equal(written[k]) for k in written)
    expect(same, f"limber export gives the output's {len(written)} tensors")


def check(training: Training, before: int, after: int, scratch: Path) -> None:
    evaluation = replace(training, epochs=0).job(after, scratch / "evaluation")
    first = last_line(run(*evaluation))["loss"]
    theirs = library_loss(training.model, training, dtype=torch.float32)
    expect_close(first, theirs, "the first loss is the library's")

    training, directory = start_and_preempt(training, before, scratch)
    output = scratch / "output"
    printed = run(*training.job(after, directory, "--output", output))
    last = last_line(printed)
    counts = last["steps"], inspect(training, directory)["samples"]
    wanted = steps_of(training), training.epochs * len(training.sequences())
    expect("step 1:" not in printed, f"it goes on, from {before} replicas to {after}")
    expect(counts == wanted, f"its steps and samples, {counts}, are {wanted}")
    expect(last["loss"] < first, f"the loss falls from {first:.4f} to {last['loss']:.4f}")
    expect_close(last["loss"], library_loss(output, training), "the library gets the output's loss")
    check_export(training, directory, output)

    config = transformers.AutoConfig.from_pretrained(training.model)
    if not any(getattr(config, name) for name in NO_DROPOUT):  # its masks follow the split
        unbroken = last_line(run(*training.command()))["loss"]
        tolerance = RESUMED_LOSS_TOLERANCE[training.device]
        expect_close(last["loss"], unbroken, "an unbroken run ends at the same loss", tolerance)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bin", type=Path, help="the folder that holds limber and gpt2")
    parser.add_argument(
        "--model", default="tiny", help="a folder; or tiny or small, which get random weights"
    )
    parser.add_argument("--tokens", type=Path, help="a file of them; by default random ones")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--replicas", type=int, nargs=2, default=[2, 3], metavar=("BEFORE", "AFTER")
    )
    parser.add_argument("--sequence-length", type=int, default=24)
    parser.add_argument("--sequences", type=int, default=10, help="of random tokens")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=30)
    args = parser.parse_args()

    os.environ.pop("LIMBER_DIR", None)
    with tempfile.TemporaryDirectory(prefix="limber-gpt2-") as name:
        scratch = Path(name)
        model = find_model(args.model, scratch / "model")
        tokens = args.tokens or scratch / "tokens.bin"
        if not args.tokens:
            # The tokens after the last whole sequence must not count.
            count = args.sequences * args.sequence_length + 1 + args.sequence_length // 2
            write_tokens(tokens, count, transformers.AutoConfig.from_pretrained(model).vocab_size)
        training = Training(
            args.bin.resolve(),
            model,
            tokens,
            args.sequence_length,
            args.epochs,
            args.batch_size,
            learning_rate=3e-3 if args.model == "tiny" else 1e-4,
            device=args.device,
        )
        try:
            check(training, *args.replicas, scratch)
        except AssertionError as failure:
            sys.exit(f"FAILED: {failure}")


if __name__ == "__main__":
    main()
