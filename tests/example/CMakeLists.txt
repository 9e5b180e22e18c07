if(TARGET fashion_mnist)
  limber_add_tests(example LINK nlohmann_json::nlohmann_json NEEDS char_lm fashion_mnist limber stream)
endif()
