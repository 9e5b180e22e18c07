# What `cmake --install` puts under its prefix. No installed file names that prefix.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/limber)

function(limber_install_library name export)
  install(TARGETS limber_${name} EXPORT ${export} INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  get_target_property(folder limber_${name} SOURCE_DIR)
  install(DIRECTORY ${folder}/include/ TYPE INCLUDE PATTERN internal EXCLUDE)
endfunction()

foreach(name base collective checkpoint metrics fit runtime)
  limber_install_library(${name} limber-targets)
endforeach()
set_target_properties(limber PROPERTIES EXPORT_NAME cli)
install(TARGETS limber EXPORT limber-targets)
install(EXPORT limber-targets NAMESPACE limber:: DESTINATION ${package_dir})

if(TARGET limber_torch)
  limber_install_library(torch limber-torch-targets)
  install(EXPORT limber-torch-targets NAMESPACE limber:: DESTINATION ${package_dir})
  install(FILES runtime/torch/libtorch.cmake DESTINATION ${package_dir})
endif()

# Programs written for one release keep working in every later one.
write_basic_package_version_file(limber-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/limber-config.cmake ${PROJECT_BINARY_DIR}/limber-config-version.cmake
        DESTINATION ${package_dir})
install(FILES CONTRIBUTING.md LICENSE README.md TYPE DOC)
install(DIRECTORY deploy docs examples TYPE DOC USE_SOURCE_PERMISSIONS)
