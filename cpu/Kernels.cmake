# Compiles the CPU kernels for one instruction set, given by the compiler flags after its name.
function(minidnn_add_cpu_backend name instruction_set)
  file(GLOB sources CONFIGURE_DEPENDS "${MINIDNN_ROOT}/cpu/*.cpp")
  minidnn_add_backend(${name} ${sources})
  target_compile_definitions(${name} PRIVATE MINIDNN_INSTRUCTION_SET="${instruction_set}")
  target_compile_options(${name} PRIVATE -O2 -ffp-contract=fast -fno-math-errno -Wall -Wextra -Wno-psabi ${ARGN})
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU) # On Arm its first scheduler hoists loads until the microkernel spills.
    target_compile_options(${name} PRIVATE -fno-schedule-insns)
  endif()
  if(NOT DEFINED CMAKE_UNITY_BUILD) # Parsing the headers once halves the build. Turn it OFF for quick rebuilds.
    set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  endif()
endfunction()
