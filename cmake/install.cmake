include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/thalweg)
install(TARGETS thalweg EXPORT thalweg INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/thalweg TYPE INCLUDE)
install(EXPORT thalweg NAMESPACE thalweg:: FILE thalweg-targets.cmake DESTINATION ${package_folder})

configure_file(cmake/thalweg-config.cmake.in thalweg-config.cmake @ONLY)
write_basic_package_version_file(thalweg-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/thalweg-config.cmake ${PROJECT_BINARY_DIR}/thalweg-config-version.cmake
        DESTINATION ${package_folder})
