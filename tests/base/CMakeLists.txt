limber_add_tests(base)
