# Only deploy/limber-pod. The manifests need a control plane: see scripts/check-kubernetes.
find_program(LIMBER_PYTHON3 python3)
if(NOT TARGET fashion_mnist OR NOT LIMBER_PYTHON3)
  limber_add_missing_test(Pods.AreTested kubernetes "python3 and the examples")
  return()
endif()

add_test(NAME Pods.KeepATrainerRunning
         COMMAND ${LIMBER_PYTHON3} -B ${CMAKE_CURRENT_SOURCE_DIR}/pods_test.py)
set_tests_properties(Pods.KeepATrainerRunning PROPERTIES TIMEOUT 600 LABELS kubernetes
                     ENVIRONMENT LIMBER_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
