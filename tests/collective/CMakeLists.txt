limber_add_tests(collective LINK limber::collective hwy::hwy)
target_include_directories(collective_tests PRIVATE ${PROJECT_SOURCE_DIR}/collective/src)
