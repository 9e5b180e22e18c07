# Asking for 3.4 would refuse Eigen 5.
find_package(Eigen3 REQUIRED NO_MODULE)
if(Eigen3_VERSION VERSION_LESS 3.4)
  message(FATAL_ERROR "Limber needs Eigen 3.4 or later, but has found ${Eigen3_VERSION}")
endif()
# Only Ceres's header-only solver and dual numbers are used. Its package would look for glog,
# SuiteSparse and a BLAS, and its library would load them, with their threads, into every trainer.
find_path(LIMBER_CERES_INCLUDE_DIR ceres/tiny_solver.h REQUIRED PATH_SUFFIXES include
          HINTS ${Ceres_ROOT} ${Ceres_DIR}/../../.. ${Eigen3_DIR}/../../..
          DOC "The headers of Ceres 2.1 or later")

limber_add_library(fit PUBLIC limber::base limber::metrics PRIVATE nlohmann_json::nlohmann_json)
target_include_directories(
  limber_fit SYSTEM PRIVATE ${LIMBER_CERES_INCLUDE_DIR}
                            $<TARGET_PROPERTY:Eigen3::Eigen,INTERFACE_INCLUDE_DIRECTORIES>)
# A trainer may build Eigen for other vector widths, and so other alignments. Under the same names
# the linker would mix its instantiations with these.
target_compile_definitions(limber_fit PRIVATE Eigen=limber_eigen ceres=limber_ceres)
if(LIMBER_SANITIZE)
  target_compile_options(limber_fit PRIVATE -O2) # unoptimised, Eigen outlasts the tests' limit
endif()
