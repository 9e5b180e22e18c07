if(TARGET tutorial_plain)
  limber_add_tests(docs SOURCES recipes.cpp LINK limber_test_ledger
                   NEEDS limber tutorial_plain tutorial_elastic tutorial_evaluated tutorial_adaptive)
  target_include_directories(docs_tests PRIVATE ${PROJECT_SOURCE_DIR}/examples)
else()
  limber_add_missing_test(Docs.IsBuilt docs "the examples: configure with -DLIMBER_BUILD_EXAMPLES=ON")
endif()
