limber_add_tests(docs)
