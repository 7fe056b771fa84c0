cmake_minimum_required(VERSION 3.25)
project(thalweg VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "First-order optimizers, weight averaging and loss planes")

set(THALWEG_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO (if nvcc is found), ON or OFF")
option(THALWEG_PYTHON "Build the Python extension" OFF)
option(THALWEG_TESTS "Build the C++ tests" OFF)
option(THALWEG_EXAMPLES "Build the C++ examples" OFF)
option(THALWEG_BENCHMARKS "Build the C++ benchmarks" OFF)
option(THALWEG_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(OpenMP REQUIRED COMPONENTS CXX)

# Gives a target the internal headers and the project's flags. With no fused multiply-adds, every
# instruction set and the GPU give the same bits. The other two let loops with sqrt and selects vectorise,
# and change no result.
function(thalweg_internal target)
  target_include_directories(${target} PRIVATE ${thalweg_SOURCE_DIR}/include ${thalweg_SOURCE_DIR}/src)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off;-fno-math-errno;-fno-trapping-math>")
  set_target_properties(${target} PROPERTIES COMPILE_WARNING_AS_ERROR ${THALWEG_WERROR})
endfunction()

# All but the CUDA runtime, for which the tests have a stand-in.
file(GLOB thalweg_sources CONFIGURE_DEPENDS src/api/*.cpp src/core/*.cpp)
add_library(thalweg_portable OBJECT ${thalweg_sources} src/cpu/backend.cpp src/cpu/dispatch.cpp)
thalweg_internal(thalweg_portable)
target_compile_definitions(thalweg_portable PRIVATE THALWEG_VERSION="${PROJECT_VERSION}")
target_link_libraries(thalweg_portable PRIVATE OpenMP::OpenMP_CXX)
set(thalweg_objects $<TARGET_OBJECTS:thalweg_portable>)

# The loops are always optimised: without inlining, shared templates would be emitted with wide instructions.
macro(thalweg_instruction_set name)
  add_library(thalweg_${name} OBJECT src/cpu/kernels.cpp)
  thalweg_internal(thalweg_${name})
  target_compile_definitions(thalweg_${name} PRIVATE THALWEG_ISA=${name} THALWEG_KERNELS=${name}_kernels)
  target_compile_options(thalweg_${name} PRIVATE -O3 -U_GLIBCXX_ASSERTIONS ${ARGN})
  # Lets GCC move a long rule's branches on its options out of the loop, which otherwise does not vectorise.
  target_compile_options(thalweg_${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:--param=max-unswitch-insns=200>)
  list(APPEND thalweg_objects $<TARGET_OBJECTS:thalweg_${name}>)
endmacro()
thalweg_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  thalweg_instruction_set(avx2 -mavx2)
  thalweg_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
endif()

add_library(thalweg STATIC ${thalweg_objects})
add_library(thalweg::thalweg ALIAS thalweg)
thalweg_internal(thalweg)
target_compile_features(thalweg PUBLIC cxx_std_20)
target_include_directories(thalweg INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(thalweg PRIVATE OpenMP::OpenMP_CXX)
include(cmake/cuda.cmake)

if(THALWEG_PYTHON)
  add_subdirectory(python/bindings)
elseif(PROJECT_IS_TOP_LEVEL)
  include(cmake/install.cmake)
endif()
if(THALWEG_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
if(THALWEG_EXAMPLES)
  add_subdirectory(examples/cpp)
endif()
if(THALWEG_BENCHMARKS)
  add_subdirectory(benchmarks/cpp)
endif()
