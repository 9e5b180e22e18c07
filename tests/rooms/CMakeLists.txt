limber_add_tests(rooms)
