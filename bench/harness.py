"""What the benchmarks that start whole jobs share. Each takes the bin folder, then maybe --tiny."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

BIN = Path(sys.argv[1])
TINY = "--tiny" in sys.argv[2:]
STOPPED = 143
# Or else glibc would map large scratch buffers anew each time, and fault their pages in.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}

Figures = dict[str, float]


@contextmanager
def job(
    replicas: int,
    program: str,
    *arguments: object,
    options: Sequence[object] = (),
    directory: Path | None = None,
) -> Iterator[subprocess.Popen[str]]:
    """Starts a program under `limber run`, by default in a fresh job directory."""
    with tempfile.TemporaryDirectory(prefix="limber-bench-") as fresh:
        command = [BIN / "limber", "run", "-n", replicas, "--dir", directory or fresh, *options]
        with subprocess.Popen(
            [str(word) for word in (*command, "--", BIN / program, *arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as launcher:
            try:
                yield launcher
            finally:
                launcher.kill()


def await_first_step(launcher: subprocess.Popen[str]) -> None:
    assert launcher.stdout is not None
    if launcher.stdout.readline() != "stepping\n":
        sys.exit(f"the job did not start:\n{launcher.communicate()[1]}")


def finish(process: subprocess.Popen[str], status: int) -> str:
    out, err = process.communicate(timeout=600)
    if process.returncode != status:
        sys.exit(f"the job exited with {process.returncode}, not {status}:\n{err}")
    return out


def figures_of(process: subprocess.Popen[str], status: int = STOPPED) -> Figures:
    """The numbers in the JSON object that the job prints last."""
    out = finish(process, status)
    printed = json.loads(out[out.rindex("{") :])
    return {key: value for key, value in printed.items() if not isinstance(value, str)}


def run_ranks(commands: Sequence[Sequence[object]], directory: Path | str) -> Figures:
    """Runs one command for each rank, with no launcher, and returns the first one's figures."""
    with ExitStack() as stack:
        ranks = []
        for rank, command in enumerate(commands):
            place = {"LIMBER_DIR": directory, "LIMBER_RANK": rank, "LIMBER_REPLICAS": len(commands)}
            process = subprocess.Popen(
                [str(word) for word in command],
                env=os.environ | {name: str(value) for name, value in place.items()},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        figures = figures_of(ranks[0], 0)
        for process in ranks[1:]:
            finish(process, 0)
        return figures


def medians(runs: Sequence[Figures]) -> Figures:
    return {key: median(run[key] for run in runs) for key in runs[0]}


def text_of(cell: object) -> str:
    if not isinstance(cell, float):
        return str(cell)
    return f"{cell:.0f}" if abs(cell) >= 1000 else f"{cell:.4g}"


def print_table(*rows: Sequence[object]) -> None:
    cells = [[text_of(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)))


def print_ratio(ratio: float) -> None:
    print(json.dumps({"ratio": round(ratio, 3)}))
