# A project that uses Thalweg. .ci/consumers builds a copy of it outside the checkout, in each of the three ways.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

if(FROM_FOLDER)
  add_subdirectory(${FROM_FOLDER} thalweg)
elseif(FROM_GIT)
  include(FetchContent)
  FetchContent_Declare(thalweg GIT_REPOSITORY ${FROM_GIT} GIT_TAG ${COMMIT})
  FetchContent_MakeAvailable(thalweg)
else()
  find_package(thalweg 0.1 REQUIRED)
endif()
if(TARGET thalweg_tests OR DEFINED Python_EXECUTABLE)
  message(FATAL_ERROR "Thalweg has brought its tests or Python along")
endif()

add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE thalweg::thalweg)
target_compile_options(consumer PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wpedantic;-Werror>")

if(AS_CUDA)  # As a project with kernels of its own would include the headers.
  set(CMAKE_CUDA_ARCHITECTURES 80)
  enable_language(CUDA)
  set_source_files_properties(main.cpp PROPERTIES LANGUAGE CUDA)
  if(CMAKE_VERSION VERSION_LESS 3.25.2)  # It has no C++20 flag for nvcc, and says nothing.
    target_compile_options(consumer PRIVATE -std=c++20)
  endif()
  set_target_properties(consumer PROPERTIES CUDA_STANDARD 20 CUDA_ARCHITECTURES 80 COMPILE_WARNING_AS_ERROR ON)
endif()
