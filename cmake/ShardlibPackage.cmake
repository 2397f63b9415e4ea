# Installs the headers, a CMake package and pkg-config files. Nothing is built, and the result can be
# moved anywhere.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(shardlib_package_dir ${CMAKE_INSTALL_DATADIR}/cmake/shardlib)
configure_package_config_file(cmake/shardlibConfig.cmake.in package/shardlibConfig.cmake
  INSTALL_DESTINATION ${shardlib_package_dir} PATH_VARS CMAKE_INSTALL_INCLUDEDIR
  NO_SET_AND_CHECK_MACRO NO_CHECK_REQUIRED_COMPONENTS_MACRO)
write_basic_package_version_file(package/shardlibConfigVersion.cmake
  COMPATIBILITY AnyNewerVersion ARCH_INDEPENDENT)
file(RELATIVE_PATH shardlib_pc_to_include
     ${CMAKE_INSTALL_FULL_DATADIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
foreach(module shardlib shardlib-compiled shardlib-torch-files)
  configure_file(cmake/${module}.pc.in package/${module}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/package/${module}.pc
          DESTINATION ${CMAKE_INSTALL_DATADIR}/pkgconfig)
endforeach()

install(DIRECTORY include/shardlib TYPE INCLUDE)
install(FILES cmake/ShardlibCompiled.cmake cmake/ShardlibDependencies.cmake cmake/ShardlibTargets.cmake
              ${PROJECT_BINARY_DIR}/package/shardlibConfig.cmake
              ${PROJECT_BINARY_DIR}/package/shardlibConfigVersion.cmake
        DESTINATION ${shardlib_package_dir})

if(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_SKIP_INSTALL_ALL_DEPENDENCY ON)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME shardlib-${PROJECT_VERSION})
  set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR})
  set(CPACK_SOURCE_IGNORE_FILES "/\\\\.git/" "/\\\\.cache/" "^${PROJECT_SOURCE_DIR}/build")
  include(CPack)
endif()
