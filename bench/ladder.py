"""Races the adaptive batch against a ladder of fixed ones, on the Fashion-MNIST example."""

import json
import math
import random
import sys
import tempfile
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median

from harness import TINY, Figures, medians, print_table

REFERENCE = 32
SIZES = [32, 64] if TINY else [32, 64, 128, 256, 512, 1024, 2048, 4096]
ADAPTIVE = "adaptive"
SEEDS = 1 if TINY else 3
# A run that ends further below the smallest fixed batch than this has not done the same training.
ACCURACY_TOLERANCE = 0.005
CONTENDER_MARGIN = 1.25
# Of a run's progress. The best schedule in hindsight picks a size for each.
SLICES = 50

# Runs the example with these flags in this job directory.
Trainer = Callable[[list[str], Path], Figures]


@dataclass
class Run:
    figures: Figures
    steps_by_slice: list[float]
    noise_by_slice: list[float]


def read_run(figures: Figures, directory: Path) -> Run:
    (history,) = (directory / "metrics").glob("launch-*.jsonl")
    points = [json.loads(line) for line in history.read_text().splitlines()]
    steps, progress, noise = [0.0], [0.0], [math.nan]
    for point in points:
        if values := point.get("values"):
            progress.append(progress[-1] + values["gain"] * (point["step"] - steps[-1]))
            steps.append(point["step"])
            noise.append(values.get("noise_scale", math.nan))

    def at(share: float, curve: list[float]) -> float:
        wanted = share * progress[-1]
        after = max(1, bisect_left(progress, wanted))
        part = (wanted - progress[after - 1]) / (progress[after] - progress[after - 1])
        return curve[after - 1] + part * (curve[after] - curve[after - 1])

    noise[0] = noise[1]
    ends = [index / SLICES for index in range(SLICES + 1)]
    return Run(
        figures,
        [at(end, steps) - at(start, steps) for start, end in pairwise(ends)],
        [at(end, noise) for end in ends[1:]],
    )


class Race:
    def __init__(self, trainer: Trainer, epochs: int, sizes: Sequence[int] = SIZES) -> None:
        self.trainer = trainer
        length = [1, "--train-samples", 640] if TINY else [epochs]
        common = ["--reference-batch-size", REFERENCE, "--effective-epochs", *length]
        self.fixed = [f"fixed {size}" for size in sizes]
        self.flags = {f"fixed {size}": [*common, "--batch-size", size] for size in sizes}
        self.flags[ADAPTIVE] = [*common, "--batch-size", REFERENCE, "--max-batch-size", 4096]
        self.runs: dict[str, list[Run]] = {name: [] for name in self.flags}

    def run(self, contender_seeds: int) -> float:
        """Prints the results, and returns the adaptive run's time ÷ the best fixed batch's."""
        self.run_seeds(range(SEEDS), list(self.flags))
        # Three seeds cannot tell 5% apart, so the contenders run on more.
        self.run_seeds(range(SEEDS, 2 if TINY else contender_seeds), self.contenders())
        self.print_runs()
        seconds = self.accurate_seconds()
        if ADAPTIVE not in seconds:
            sys.exit(f"the adaptive run missed the accuracy of {self.fixed[0]}")
        adaptive = seconds.pop(ADAPTIVE)
        best = min(seconds.values())
        hindsight = self.print_hindsight(list(seconds))
        print(f"{self.fixed[0]} ÷ adaptive: {seconds[self.fixed[0]] / adaptive:.2f}")
        print(f"hindsight ÷ best fixed: {hindsight / best:.3f}")
        print(f"adaptive ÷ hindsight: {adaptive / hindsight:.3f}")
        return adaptive / best

    def run_seeds(self, seeds: range, names: list[str]) -> None:
        for seed in seeds:
            for name in random.sample(names, len(names)):
                flags = [str(flag) for flag in (*self.flags[name], "--seed", seed)]
                with tempfile.TemporaryDirectory(prefix="limber-bench-") as directory:
                    figures = self.trainer(flags, Path(directory))
                    self.runs[name].append(read_run(figures, Path(directory)))

    def middle(self, name: str) -> Figures:
        return medians([run.figures for run in self.runs[name]])

    def accurate_seconds(self) -> dict[str, float]:
        floor = 0 if TINY else self.middle(self.fixed[0])["accuracy"] - ACCURACY_TOLERANCE
        rows = {name: self.middle(name) for name in self.runs}
        return {
            name: row["train_seconds"] for name, row in rows.items() if row["accuracy"] >= floor
        }

    def contenders(self) -> list[str]:
        seconds = self.accurate_seconds()
        slowest = CONTENDER_MARGIN * min(seconds.get(name, math.inf) for name in self.fixed)
        return [ADAPTIVE, *(name for name in self.fixed if seconds.get(name, math.inf) <= slowest)]

    def print_runs(self) -> None:
        columns = ["train_seconds", "accuracy", "steps", "samples", "batch_size"]

        def row(name: str) -> list[object]:
            seconds = [run.figures["train_seconds"] for run in self.runs[name]]
            middle = self.middle(name)
            return [name, *(middle[c] for c in columns), len(seconds), min(seconds), max(seconds)]

        print_table(["", *columns, "runs", "fastest", "slowest"], *map(row, self.runs))

    def seconds_by_slice(self, name: str) -> list[float]:
        """The fixed batch's time, spread by the steps that its measured noise asked for."""
        by_run = [run.steps_by_slice for run in self.runs[name]]
        steps = [median(each) for each in zip(*by_run, strict=True)]
        step_time = self.middle(name)["train_seconds"] / sum(steps)
        return [step_time * count for count in steps]

    def print_hindsight(self, names: list[str]) -> float:
        costs = {name: self.seconds_by_slice(name) for name in names}
        picks = [min((costs[name][i], name) for name in names) for i in range(SLICES)]
        changes = [
            f"{name} at {index / SLICES:.0%}"
            for index, (_, name) in enumerate(picks)
            if index == 0 or name != picks[index - 1][1]
        ]
        seconds = sum(cost for cost, _ in picks)
        first, last = (
            median(run.noise_by_slice[i] for run in self.runs[ADAPTIVE]) for i in (0, -1)
        )
        print(f"noise scale: {first:.0f} at {1 / SLICES:.0%} of the run, {last:.0f} at its end")
        print(f"best schedule in hindsight: {seconds:.3f} s, with {', '.join(changes)}")
        return seconds
