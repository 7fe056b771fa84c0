cmake_minimum_required(VERSION 3.25)
project(thalweg VERSION 0.3.0 LANGUAGES CXX
        DESCRIPTION "First-order optimizers, weight averaging and loss planes")

option(THALWEG_PYTHON "Build the Python extension" OFF)
option(THALWEG_TESTS "Build the C++ tests" OFF)
option(THALWEG_GOOGLETEST "With those, build the ones that need GoogleTest" ON)
option(THALWEG_EXAMPLES "Build the C++ examples" OFF)
option(THALWEG_BENCHMARKS "Build the C++ benchmarks" OFF)
option(THALWEG_FUZZ "Build the fuzzer of the state file reader (needs Clang)" OFF)
option(THALWEG_INSTALL "Install the library and its CMake package" ${PROJECT_IS_TOP_LEVEL})
option(THALWEG_AVX512 "On x86-64, build the loops for AVX-512 too" ON)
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
  target_compile_options(${target} PRIVATE -Wall -Wextra -ffp-contract=off -fno-math-errno -fno-trapping-math)
  set_target_properties(${target} PROPERTIES COMPILE_WARNING_AS_ERROR ${THALWEG_WERROR})
endfunction()

# The GPU's kernels are compiled at run time, from the text of these headers.
file(GLOB thalweg_kernel_headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
     include/thalweg/rules/*.hpp src/cuda/device/*.hpp src/formats/*.hpp src/kernels/*.hpp)
foreach(name format inline rule sampling scalar)
  list(APPEND thalweg_kernel_headers include/thalweg/${name}.hpp)
endforeach()
list(APPEND thalweg_kernel_headers src/cuda/arguments.hpp)
add_custom_command(OUTPUT embedded_headers.cpp DEPENDS cmake/embed.cmake ${thalweg_kernel_headers} VERBATIM
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} "-DHEADERS=${thalweg_kernel_headers}"
          -DOUTPUT=embedded_headers.cpp -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake)

file(GLOB thalweg_loops CONFIGURE_DEPENDS src/cpu/loops/*.cpp)
# The loops are always optimised: without inlining, shared templates would be emitted with wide instructions.
macro(thalweg_instruction_set name)
  add_library(thalweg_${name} OBJECT ${thalweg_loops})
  thalweg_internal(thalweg_${name})
  target_compile_definitions(thalweg_${name} PRIVATE THALWEG_ISA=${name} THALWEG_LOOPS=${name}_loops)
  target_compile_options(thalweg_${name} PRIVATE -O3 -U_GLIBCXX_ASSERTIONS ${ARGN})
  # A copy of each loop for each choice of a rule's options would be no faster, and takes long to compile.
  target_compile_options(thalweg_${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-unswitch-loops>)
  # Under AddressSanitizer, tracking the scope of every inlined temporary makes these files four times as slow to compile.
  target_compile_options(thalweg_${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-sanitize-address-use-after-scope>)
  list(APPEND thalweg_objects $<TARGET_OBJECTS:thalweg_${name}>)
endmacro()
set(thalweg_objects "")
thalweg_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # Short of registers, GCC would make constants anew inside the loops, and leave long chains together.
  set(thalweg_avx2_tuning -mtune-ctrl=^inter_unit_moves_to_vec -fschedule-insns -fsched-pressure)
  thalweg_instruction_set(avx2 -mavx2 -mf16c "$<$<CXX_COMPILER_ID:GNU>:${thalweg_avx2_tuning}>")
  if(THALWEG_AVX512)
    thalweg_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
    set_source_files_properties(src/cpu/dispatch.cpp PROPERTIES COMPILE_DEFINITIONS THALWEG_HAS_AVX512)
  endif()
endif()

add_library(thalweg STATIC ${thalweg_objects} src/cpu/backend.cpp src/cpu/dispatch.cpp
            ${PROJECT_BINARY_DIR}/embedded_headers.cpp)
foreach(folder cuda engine geometry plan standalone)
  file(GLOB sources CONFIGURE_DEPENDS src/${folder}/*.cpp)
  target_sources(thalweg PRIVATE ${sources})
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${folder})
endforeach()
# Most of a small file's time goes on the standard headers, so each folder is compiled as one file.
set_target_properties(thalweg PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
add_library(thalweg::thalweg ALIAS thalweg)
thalweg_internal(thalweg)
target_compile_features(thalweg PUBLIC cxx_std_20)
# The rules' headers use std::array in device code, which nvcc otherwise warns of in a user's .cu file.
target_compile_options(thalweg INTERFACE $<$<COMPILE_LANG_AND_ID:CUDA,NVIDIA>:--expt-relaxed-constexpr>)
target_include_directories(thalweg INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_definitions(thalweg PRIVATE THALWEG_VERSION="${PROJECT_VERSION}")
target_link_libraries(thalweg PRIVATE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})

if(THALWEG_PYTHON)
  add_subdirectory(python/bindings)
elseif(THALWEG_INSTALL)
  include(cmake/install.cmake)
endif()
if(THALWEG_TESTS OR THALWEG_EXAMPLES)
  enable_testing()
endif()
if(THALWEG_TESTS)
  add_subdirectory(tests/mock_driver)
  add_subdirectory(tests/cpp)
endif()
if(THALWEG_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
if(THALWEG_EXAMPLES)
  add_subdirectory(examples/cpp)
endif()
if(THALWEG_BENCHMARKS)
  add_subdirectory(benchmarks/cpp)
endif()
