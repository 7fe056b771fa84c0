include(FetchContent)
FetchContent_Declare(googletest
  GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.15.2
  FIND_PACKAGE_ARGS NAMES GTest)
set(INSTALL_GTEST OFF)
FetchContent_MakeAvailable(googletest)

# Every *_test.cpp is linked twice; see devices.hpp.
file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
find_package(Eigen3 QUIET NO_MODULE)
if(NOT Eigen3_FOUND)
  message(WARNING "Thalweg: Eigen was not found, so its tests are left out")
  list(FILTER sources EXCLUDE REGEX "/eigen_test\\.cpp$")
endif()
add_library(thalweg_test_objects OBJECT ${sources})
thalweg_internal(thalweg_test_objects)
target_compile_options(thalweg_test_objects PRIVATE -O0)  # They take longer to optimise than to run.
target_compile_definitions(thalweg_test_objects PRIVATE THALWEG_FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")
target_link_libraries(thalweg_test_objects PUBLIC GTest::gmock_main OpenMP::OpenMP_CXX)
if(Eigen3_FOUND)
  target_link_libraries(thalweg_test_objects PRIVATE Eigen3::Eigen)
endif()

add_executable(thalweg_tests launches.cpp)
thalweg_internal(thalweg_tests)
target_compile_options(thalweg_tests PRIVATE -O0)
target_link_libraries(thalweg_tests PRIVATE thalweg_test_objects thalweg thalweg_stand_in)
add_test(NAME cpu_and_stand_in_gpu COMMAND thalweg_tests --gtest_brief=1)

add_executable(thalweg_gpu_tests)
target_link_libraries(thalweg_gpu_tests PRIVATE thalweg_test_objects thalweg)
add_test(NAME real_gpu COMMAND thalweg_gpu_tests --gtest_brief=1 --gtest_filter=*/cuda)
set_tests_properties(real_gpu PROPERTIES SKIP_REGULAR_EXPRESSION "PASSED  \\] 0 tests")

if(TARGET thalweg_avx2)
  add_test(NAME isa_symbols COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -Davx2=$<TARGET_OBJECTS:thalweg_avx2>
           -Davx512=$<TARGET_OBJECTS:thalweg_avx512> -P ${CMAKE_CURRENT_SOURCE_DIR}/isa_symbols.cmake)
endif()
