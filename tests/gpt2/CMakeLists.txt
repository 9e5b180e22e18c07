# These are in Python, since what they compare with is the transformers library.
set(python ${LIMBER_TORCH_ROOT}/bin/python)
file(GLOB transformers ${LIMBER_TORCH_ROOT}/lib/python3*/site-packages/transformers)
if(NOT TARGET gpt2 OR NOT EXISTS ${python} OR NOT transformers)
  limber_add_missing_torch_test(Gpt2.IsTested "the examples, and transformers beside LibTorch")
  return()
endif()

function(add_gpt2_test name script)
  add_test(NAME Gpt2.${name} COMMAND ${python} -B ${CMAKE_CURRENT_SOURCE_DIR}/${script}
                                     ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  set_tests_properties(Gpt2.${name} PROPERTIES TIMEOUT 600 LABELS gpt2
                       ENVIRONMENT "HF_HUB_OFFLINE=1;OMP_NUM_THREADS=1")
endfunction()

add_gpt2_test(FineTunesThroughAPreemption check_fine_tuning.py)
add_gpt2_test(ModelsFoldersAndBadInput gpt2_test.py)
