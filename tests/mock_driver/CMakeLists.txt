# A mock of NVIDIA's driver, which runs PTX on the CPU. It has the driver's name, so once a process has
# loaded it, the library's own dlopen finds it. It checks every access itself, and needs no sanitizer.
add_library(thalweg_mock_driver SHARED arithmetic.cpp driver.cpp machine.cpp memory.cpp parse.cpp)
thalweg_internal(thalweg_mock_driver)
target_include_directories(thalweg_mock_driver INTERFACE .)
target_compile_options(thalweg_mock_driver PRIVATE -O2 -fno-sanitize=all)
set_target_properties(thalweg_mock_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1 UNITY_BUILD ON)

# With NVIDIA's header, the compiler checks our declarations of the driver's calls.
find_path(CUDA_HEADERS cuda.h PATHS /usr/local/cuda/include)
if(CUDA_HEADERS)
  add_library(thalweg_prototypes OBJECT prototypes.cpp)
  thalweg_internal(thalweg_prototypes)
  target_include_directories(thalweg_prototypes SYSTEM PRIVATE ${CUDA_HEADERS})
endif()
