"""Runs a program that times Open MPI's allreduce beside step.reduce, with Open MPI at its best."""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence

from harness import KEEP_FREED_MEMORY, TINY, Figures, finish

Variables = dict[str, str]
Sizes = dict[int, int]  # in KiB, with the rounds of each

MPIRUN = ["mpirun", "--allow-run-as-root"]
TUNED = KEEP_FREED_MEMORY | {
    "OMPI_MCA_coll_tuned_use_dynamic_rules": "1",
    "OMPI_MCA_coll_tuned_allreduce_algorithm_segmentsize": str(1 << 19),
}


def set_ups(*transports: Variables) -> list[Variables]:
    """As installed, and then with recursive doubling, two rings and Rabenseifner's algorithm."""
    tuned = [
        TUNED | transport | {"OMPI_MCA_coll_tuned_allreduce_algorithm": algorithm}
        for transport in transports
        for algorithm in "3456"
    ]
    return [{}, *([] if TINY else tuned)]


def launch(command: Sequence[object], sizes: Sizes, variables: Variables) -> list[Figures]:
    """A row of seconds for each size."""
    numbers = [number for size in sizes.items() for number in size]
    with (
        tempfile.TemporaryDirectory(prefix="limber-bench-") as folder,
        subprocess.Popen(
            [str(word) for word in (*command, *numbers)],
            env=os.environ | {"LIMBER_DIR": folder} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as mpirun,
    ):
        try:
            return [json.loads(line) for line in finish(mpirun, 0).splitlines()]
        finally:
            mpirun.terminate()


def lead(row: Figures) -> float:
    return row["mpi"] / row["limber"]


def at_its_best(
    run: Callable[[Sizes, Variables], list[Figures]], sizes: Sizes, tried: list[Variables]
) -> list[Figures]:
    """Each size's row under the set-up that suits it, with the lead under the first as "untuned".

    That set-up is timed afresh, since the best of several noisy times is partly luck.
    """
    runs = [run(sizes, each) for each in tried]
    rows = []
    for index, (kib, rounds) in enumerate(sizes.items()):
        leads = [lead(each[index]) for each in runs]
        best = tried[leads.index(min(leads))]
        again = runs[0] if TINY else [run({kib: rounds}, best)[0] for _ in range(3)]
        rows.append(sorted(again, key=lead)[len(again) // 2] | {"untuned": leads[0]})
    return rows
