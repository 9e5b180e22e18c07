limber_add_tests(fit SOURCES simulated_clusters.cpp LINK limber::fit)
