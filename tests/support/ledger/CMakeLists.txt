add_library(limber_test_ledger STATIC ledger.cpp)
target_include_directories(limber_test_ledger PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(limber_test_ledger PUBLIC limber::limber)
target_compile_options(limber_test_ledger PRIVATE -O1)
limber_set_warnings(limber_test_ledger)

limber_add_program(ledger_trainer SOURCES main.cpp LINK limber_test_ledger)
target_compile_options(ledger_trainer PRIVATE -O0)
