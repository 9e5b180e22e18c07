"""Prints what Holistic Trace Analysis finds in each folder of traces, rank by rank."""

import sys
from pathlib import Path

from hta.trace_analysis import TraceAnalysis  # type: ignore

for folder in sys.argv[1:]:
    traces = TraceAnalysis(trace_dir=folder, include_last_profiler_step=True).t
    symbols = traces.symbol_table.get_sym_table()
    for rank, spans in sorted(traces.get_all_traces().items()):
        reduced = spans["iteration"][spans["name"] == symbols.index("reduce")]
        print(f"{Path(folder).name}, rank {rank}: reductions in steps", *sorted(reduced))
