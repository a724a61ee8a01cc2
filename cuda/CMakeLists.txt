include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE) # Look again next time.
  if(MINIDNN_CUDA STREQUAL "AUTO")
    message(STATUS "No working nvcc was found: building without CUDA")
    return()
  endif()
  message(FATAL_ERROR "MINIDNN_CUDA is ${MINIDNN_CUDA}, but no working nvcc was found. Put it on PATH or set CUDACXX.")
endif()

# Set CUDAARCHS (to "native", say) to build for other cards than the usual ones, which are listed below.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND "$ENV{CUDAARCHS}" STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES OFF)
endif()
enable_language(CUDA)

# nvcc parses the headers four times for each file, which takes longer than compiling a small kernel. So only the
# matrix products are compiled apart, and the other files of each language as one.
file(GLOB products CONFIGURE_DEPENDS conv_*.cu)
foreach(language cu cpp)
  file(GLOB others CONFIGURE_DEPENDS *.${language})
  list(REMOVE_ITEM others ${products})
  list(JOIN others "\"\n#include \"" others)
  file(CONFIGURE OUTPUT others.${language} CONTENT "#include \"@others@\"\n" @ONLY)
endforeach()
minidnn_add_backend(cuda ${products} "${CMAKE_CURRENT_BINARY_DIR}/others.cu" "${CMAKE_CURRENT_BINARY_DIR}/others.cpp")
set_target_properties(cuda PROPERTIES CUDA_STANDARD 17 CUDA_STANDARD_REQUIRED ON CUDA_RUNTIME_LIBRARY Static)
target_include_directories(cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(cuda PRIVATE ${CMAKE_DL_LIBS})
# Another copy of the CUDA runtime in the process, such as PyTorch's, must not meet ours.
target_link_options(cuda PRIVATE "LINKER:--exclude-libs,ALL")
# Division and square roots good to 2 units in the last place need no slow path, and the CPU flushes denormals too.
target_compile_options(cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--prec-div=false;--prec-sqrt=false;--ftz=true>"
                                    "$<$<COMPILE_LANGUAGE:CXX>:-Os;-Wall;-Wextra>")

if(NOT CMAKE_CUDA_ARCHITECTURES)
  # Nothing here is newer than sm_80, so one pass of the front end serves every later card, and its PTX the
  # cards to come.
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE known COMMAND_ERROR_IS_FATAL ANY)
  set(flags "-gencode=arch=compute_75,code=sm_75" "-gencode=arch=compute_80,code=compute_80")
  foreach(card sm_80 sm_90 sm_100 sm_120)
    if(known MATCHES "${card}")
      list(APPEND flags "-gencode=arch=compute_80,code=${card}")
    endif()
  endforeach()
  target_compile_options(cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
endif()
