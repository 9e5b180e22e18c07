limber_add_tests(fit LINK limber::fit)
