cmake_minimum_required(VERSION 3.24)
project(minidnn LANGUAGES CXX)

set(MINIDNN_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO (if nvcc is found), ON (or fail) or OFF")

include(cmake/Backend.cmake)

if(NOT MINIDNN_CUDA STREQUAL "OFF")
  add_subdirectory(cuda)
endif()
add_subdirectory(cpu)

set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_native NO_EXTRAS python/bindings/module.cpp runtime/runtime.cpp runtime/check.cpp)
set_target_properties(_native PROPERTIES UNITY_BUILD ON)
target_compile_options(_native PRIVATE -Os -Wall -Wextra)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)
install(TARGETS _native LIBRARY DESTINATION minidnn)
install(DIRECTORY models/ DESTINATION minidnn/recipes FILES_MATCHING PATTERN "*.yaml")
include(cmake/Mnist.cmake)
