# Adds the CUDA back end to the target `thalweg`, or its stand-in. Sets thalweg_has_cuda.

set(thalweg_has_cuda ${THALWEG_CUDA})
if(THALWEG_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  set(thalweg_has_cuda OFF)
  if(CMAKE_CUDA_COMPILER)
    find_package(CUDAToolkit 12.1)
    set(thalweg_has_cuda ${CUDAToolkit_FOUND})
  endif()
endif()

if(NOT thalweg_has_cuda)
  message(STATUS "Thalweg: building without CUDA")
  target_sources(thalweg PRIVATE src/cuda/absent.cpp)
  return()
endif()

# For the GPUs of this machine if it has any, and otherwise for the A100, the H100 and, through PTX, later ones.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE capabilities RESULT_VARIABLE failed ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" capabilities "${capabilities}")
  if(NOT failed AND capabilities)
    string(REPLACE "." "" CMAKE_CUDA_ARCHITECTURES "${capabilities}")
    list(REMOVE_DUPLICATES CMAKE_CUDA_ARCHITECTURES)
  else()
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  endif()
endif()
enable_language(CUDA)
find_package(CUDAToolkit 12.1 REQUIRED)  # Earlier ones limit a kernel's arguments to 4 KB.
list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
string(REPLACE "-real" "" architectures "${architectures}")
message(STATUS "Thalweg: building CUDA kernels for ${architectures}")

# An object library, so that projects which use Thalweg need not enable the CUDA language.
add_library(thalweg_cuda OBJECT src/cuda/backend.cpp src/cuda/exact.cu src/cuda/flushing.cu src/cuda/memory.cu)
thalweg_internal(thalweg_cuda)
set_target_properties(thalweg_cuda PROPERTIES CUDA_STANDARD 20 CUDA_EXTENSIONS OFF)
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # Debian 12's CMake, 3.25.1, does not know the flag.
target_compile_definitions(thalweg_cuda PRIVATE THALWEG_CUDA_ARCHITECTURES="${architectures}")
target_compile_options(thalweg_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--fmad=false>")
set_source_files_properties(src/cuda/flushing.cu PROPERTIES COMPILE_OPTIONS --ftz=true)

target_sources(thalweg PRIVATE $<TARGET_OBJECTS:thalweg_cuda>)
target_link_libraries(thalweg PRIVATE CUDA::cudart_static)
