# Writes minidnn/op_list.h into the folder MINIDNN_GENERATED, from the headers in include/minidnn/ops/.
# Builds without CMake run it alone: cmake -DMINIDNN_GENERATED=FOLDER -P Ops.cmake
cmake_minimum_required(VERSION 3.24)

function(minidnn_list_ops)
  cmake_path(GET CMAKE_CURRENT_FUNCTION_LIST_DIR PARENT_PATH root)
  if(NOT CMAKE_SCRIPT_MODE_FILE)
    set(watch CONFIGURE_DEPENDS)
  endif()
  file(GLOB headers RELATIVE "${root}/include" ${watch} "${root}/include/minidnn/ops/*.h")

  foreach(header ${headers})
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${root}/include/${header}")
    string(APPEND includes "#include \"${header}\"\n")
    file(STRINGS "${root}/include/${header}" lines REGEX "^ *MINIDNN_OP\\(")
    list(TRANSFORM lines REPLACE "^ *MINIDNN_OP\\(([A-Za-z0-9_]+).*" "\\1")
    list(APPEND names ${lines})
  endforeach()

  list(JOIN names ", " types)
  list(JOIN names ") X(" calls)
  # This leaves an unchanged file alone, so that nothing is rebuilt for it.
  file(CONFIGURE OUTPUT "${MINIDNN_GENERATED}/minidnn/op_list.h" @ONLY CONTENT [[
// Written by cmake/Ops.cmake.
#pragma once

@includes@
#define MINIDNN_OP_TYPES @types@
#define MINIDNN_OPS(X) X(@calls@)
]])
endfunction()

minidnn_list_ops()
