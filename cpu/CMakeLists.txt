include(Kernels.cmake)

minidnn_add_cpu_backend(cpu_baseline baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  minidnn_add_cpu_backend(cpu_avx2 avx2 -mavx2 -mfma -mf16c -mtune=haswell)
  minidnn_add_cpu_backend(cpu_avx512 avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mtune=skylake-avx512)
endif()
