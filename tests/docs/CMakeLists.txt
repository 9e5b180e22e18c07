if(TARGET tutorial_plain)
  limber_add_tests(docs NEEDS limber tutorial_plain tutorial_elastic tutorial_evaluated
                   tutorial_adaptive)
endif()
