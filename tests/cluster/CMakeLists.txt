find_package(nlohmann_json REQUIRED)

if(TARGET fashion_mnist)
  limber_add_tests(cluster SOURCES fixtures.cpp hosts.cpp
                   LINK limber_test_ledger nlohmann_json::nlohmann_json
                   NEEDS limber ledger_trainer fashion_mnist)
  target_include_directories(cluster_tests PRIVATE ${PROJECT_SOURCE_DIR}/runtime/src)
else()
  limber_add_missing_test(Cluster.IsBuilt cluster "the examples: configure with -DLIMBER_BUILD_EXAMPLES=ON")
endif()
