# These are in Python, since what they compare with is the transformers library.
set(python ${LIMBER_TORCH_ROOT}/bin/python)
file(GLOB transformers ${LIMBER_TORCH_ROOT}/lib/python3*/site-packages/transformers)
if(NOT TARGET gpt2 OR NOT EXISTS ${python} OR NOT transformers)
  limber_add_missing_torch_test(Gpt2.IsTested "the examples, and transformers beside LibTorch")
  return()
endif()

function(add_gpt2_test name script)
  add_test(NAME Gpt2.${name} COMMAND ${python} -B ${CMAKE_CURRENT_SOURCE_DIR}/${script} ${ARGN})
  set_tests_properties(Gpt2.${name} PROPERTIES TIMEOUT 600 LABELS gpt2
                       ENVIRONMENT "HF_HUB_OFFLINE=1;OMP_NUM_THREADS=1")
endfunction()

set(bin ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
add_gpt2_test(FineTunesThroughAPreemption check_fine_tuning.py ${bin})
add_gpt2_test(ModelsFoldersAndBadInput gpt2_test.py ${bin})

if(TARGET limber_cuda_headers AND NOT EXISTS ${LIMBER_TORCH_ROOT}/lib/libtorch_cuda.so)
  # A folder like bin/, whose gpt2 has the stand-in for a GPU.
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/bin)
  set(stand_in ${PROJECT_BINARY_DIR}/stand_in)
  file(MAKE_DIRECTORY ${folder})
  file(CREATE_LINK ${bin}/limber ${folder}/limber SYMBOLIC)
  file(WRITE ${folder}/gpt2 "#!/bin/sh
export LD_LIBRARY_PATH='${stand_in}' LD_PRELOAD=libtorch_cuda.so.0
exec '${bin}/gpt2' \"$@\"
")
  file(CHMOD ${folder}/gpt2 PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
  add_gpt2_test(TrainsOnTheStandIn preemption.py ${folder} tiny 2 1 --device cuda)
endif()
