# The shared library: the whole core, the C API, and the files that let others find them.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(reasoning_core_shared SHARED)
add_unit(reasoning_core_shared c_api boundary.cpp engine.cpp node.cpp options.cpp results.cpp run.cpp)
configure_file(exports.map.in exports.map)
set(exports ${CMAKE_CURRENT_BINARY_DIR}/exports.map)
set_target_properties(reasoning_core_shared PROPERTIES
  OUTPUT_NAME reasoning_core EXPORT_NAME reasoning_core VERSION ${PROJECT_VERSION} SOVERSION 0
  LINK_DEPENDS ${exports})
target_compile_definitions(reasoning_core_shared PRIVATE RC_VERSION="${PROJECT_VERSION}")
target_compile_features(reasoning_core_shared PUBLIC cxx_std_20)
target_include_directories(reasoning_core_shared INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(reasoning_core_shared PRIVATE
  $<LINK_LIBRARY:WHOLE_ARCHIVE,reasoning_core> reasoning_core_internals)
target_link_options(reasoning_core_shared PRIVATE LINKER:--version-script=${exports})

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/reasoning_core)
install(TARGETS reasoning_core_shared EXPORT reasoning_core)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/reasoning_core TYPE INCLUDE)
install(EXPORT reasoning_core NAMESPACE reasoning_core:: FILE reasoning_core-config.cmake
        DESTINATION ${package})
write_basic_package_version_file(reasoning_core-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/reasoning_core-config-version.cmake DESTINATION ${package})

# Relative to the file itself, so that `cmake --install --prefix` works and the folder can move.
file(RELATIVE_PATH headers_from_pkgconfig ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
                                          ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(reasoning_core.pc.in reasoning_core.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/reasoning_core.pc
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
