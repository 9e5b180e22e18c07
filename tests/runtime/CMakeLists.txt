limber_add_tests(runtime LINK limber_test_ledger limber::fit NEEDS limber ledger_trainer)
target_include_directories(runtime_tests PRIVATE ${PROJECT_SOURCE_DIR}/runtime/src)
