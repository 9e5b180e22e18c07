limber_add_tests(readers LINK limber_test_ledger NEEDS limber)
