# What every back end shares, in the package and in the tests' own builds.
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
get_filename_component(MINIDNN_ROOT "${CMAKE_CURRENT_LIST_DIR}" DIRECTORY)
find_package(Threads REQUIRED)

set(MINIDNN_GENERATED "${CMAKE_BINARY_DIR}/generated")
include("${CMAKE_CURRENT_LIST_DIR}/Ops.cmake")
include_directories("${MINIDNN_ROOT}/include" "${MINIDNN_ROOT}" "${MINIDNN_GENERATED}")

# A back end is a library <name>.so that exports minidnn_open alone.
function(minidnn_add_backend name)
  add_library(${name} MODULE ${ARGN})
  target_link_libraries(${name} PRIVATE Threads::Threads)
  set_target_properties(
    ${name} PROPERTIES PREFIX "" SUFFIX ".so" CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden
                       VISIBILITY_INLINES_HIDDEN ON)
  install(TARGETS ${name} LIBRARY DESTINATION minidnn/backends)
endfunction()
