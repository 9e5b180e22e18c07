limber_add_tests(faults SOURCES fixture.cpp LINK limber_test_ledger NEEDS limber ledger_trainer)
target_include_directories(faults_tests PRIVATE ${PROJECT_SOURCE_DIR}/collective/src)

add_test(NAME Chaos.ShortSeededRun
         COMMAND ${PROJECT_SOURCE_DIR}/scripts/chaos --faults 20 --seed 1
                 --programs $<TARGET_FILE_DIR:limber>)
add_test(NAME Chaos.ShortLiveRun
         COMMAND ${PROJECT_SOURCE_DIR}/scripts/chaos --live --faults 100 --seed 1
                 --programs $<TARGET_FILE_DIR:limber>)
set_tests_properties(Chaos.ShortSeededRun Chaos.ShortLiveRun PROPERTIES TIMEOUT 600 LABELS faults
                     SKIP_RETURN_CODE 77)
