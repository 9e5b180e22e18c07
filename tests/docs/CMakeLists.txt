if(TARGET tutorial_plain)
  limber_add_tests(docs NEEDS limber tutorial_plain tutorial_elastic tutorial_evaluated
                   tutorial_adaptive)
else()
  limber_add_missing_test(Docs.IsBuilt docs "the examples: configure with -DLIMBER_BUILD_EXAMPLES=ON")
endif()
