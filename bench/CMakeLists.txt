# Each <name>_bench.cpp becomes the program <name>_bench, which scripts/bench runs.

