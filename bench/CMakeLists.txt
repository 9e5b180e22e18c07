# Each <name>_bench.cpp becomes the program <name>_bench, which scripts/bench runs.

limber_add_program(fit_bench SOURCES fit_bench.cpp LINK limber::fit)
