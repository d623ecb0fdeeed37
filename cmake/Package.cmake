# Installs what kernel authors need. The prefix is the Python package's folder.

include(CMakePackageConfigHelpers)
write_basic_package_version_file(${PROJECT_BINARY_DIR}/opbridgeConfigVersion.cmake
                                 COMPATIBILITY AnyNewerVersion ARCH_INDEPENDENT)
install(FILES cmake/opbridgeConfig.cmake cmake/OpbridgeAddModule.cmake
              ${PROJECT_BINARY_DIR}/opbridgeConfigVersion.cmake
        DESTINATION cmake)
install(DIRECTORY kernels/include/ ${OPBRIDGE_STAGED_INCLUDE}/ DESTINATION include)
