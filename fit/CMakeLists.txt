find_package(Ceres 2.1 QUIET REQUIRED)
find_package(Eigen3 3.4 REQUIRED NO_MODULE)

# Only Ceres's header-only solver and dual numbers are used. Linking its library would load glog,
# SuiteSparse and a BLAS, with their threads, into every trainer.
limber_add_library(fit PUBLIC limber::base limber::metrics PRIVATE nlohmann_json::nlohmann_json)
target_include_directories(
  limber_fit SYSTEM PRIVATE $<TARGET_PROPERTY:Ceres::ceres,INTERFACE_INCLUDE_DIRECTORIES>
                            $<TARGET_PROPERTY:Eigen3::Eigen,INTERFACE_INCLUDE_DIRECTORIES>)
# A trainer may build Eigen for other vector widths, and so other alignments. Under the same names
# the linker would mix its instantiations with these.
target_compile_definitions(limber_fit PRIVATE Eigen=limber_eigen ceres=limber_ceres)
