"""Runs a program that times Open MPI's allreduce beside step.reduce, with Open MPI at its best."""

import json
import os
import subprocess
import tempfile
from collections.abc import Sequence

from harness import KEEP_FREED_MEMORY, TINY, Figures, finish

Variables = dict[str, str]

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


def launch(command: Sequence[object], sizes: dict[int, int], variables: Variables) -> list[Figures]:
    """A row of seconds for each size, which is given in KiB, with its rounds."""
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
