limber_add_tests(elastic SOURCES ../faults/fixture.cpp ../cluster/fixtures.cpp ../cluster/hosts.cpp
                 LINK limber_test_ledger NEEDS limber ledger_trainer)
target_include_directories(elastic_tests PRIVATE ${PROJECT_SOURCE_DIR}/runtime/src)
