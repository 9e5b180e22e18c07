# `cpack -B build --config build/CPackConfig.cmake` makes the Debian package.

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The Limber maintainers")
set(CPACK_PACKAGE_DESCRIPTION "Static libraries, headers, a CMake package and the limber command.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION libdevel)
# dpkg-shlibdeps adds what the command needs to run. These are what limber-config.cmake looks for.
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(dev_packages libcereal-dev libfmt-dev libhwy-dev libsodium-dev libspdlog-dev
                 libtomlplusplus-dev libxxhash-dev pkg-config)
list(JOIN dev_packages ", " CPACK_DEBIAN_PACKAGE_DEPENDS)
include(CPack)
