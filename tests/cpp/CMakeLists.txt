add_executable(thalweg_every_rule every_rule.cpp)
thalweg_internal(thalweg_every_rule)
target_compile_options(thalweg_every_rule PRIVATE -O0)
target_link_libraries(thalweg_every_rule PRIVATE thalweg)
add_test(NAME every_rule_cpu COMMAND thalweg_every_rule cpu)
add_test(NAME every_rule_real_gpu COMMAND thalweg_every_rule cuda)
set_tests_properties(every_rule_real_gpu PROPERTIES SKIP_RETURN_CODE 77)
foreach(share 0 1 2 3)
  add_test(NAME every_rule_mock_gpu_${share} COMMAND thalweg_every_rule cuda ${share} 4)
  set_tests_properties(every_rule_mock_gpu_${share} PROPERTIES SKIP_RETURN_CODE 77
    ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:thalweg_mock_driver>)
endforeach()
if(NOT THALWEG_GOOGLETEST)
  return()
endif()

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
set_target_properties(thalweg_test_objects PROPERTIES UNITY_BUILD ON)
target_compile_definitions(thalweg_test_objects PRIVATE THALWEG_FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")
target_link_libraries(thalweg_test_objects PUBLIC GTest::gmock_main OpenMP::OpenMP_CXX)
if(Eigen3_FOUND)
  target_link_libraries(thalweg_test_objects PRIVATE Eigen3::Eigen)
endif()

add_executable(thalweg_tests launches.cpp)
thalweg_internal(thalweg_tests)
target_compile_options(thalweg_tests PRIVATE -O0)
target_link_libraries(thalweg_tests PRIVATE thalweg_test_objects thalweg thalweg_mock_driver)
add_test(NAME cpu_and_mock_gpu COMMAND thalweg_tests --gtest_brief=1)
set_tests_properties(cpu_and_mock_gpu PROPERTIES COST 100)  # The longest starts first.

add_executable(thalweg_gpu_tests)
target_link_libraries(thalweg_gpu_tests PRIVATE thalweg_test_objects thalweg)
add_test(NAME real_gpu COMMAND thalweg_gpu_tests --gtest_brief=1 --gtest_filter=*/cuda)
set_tests_properties(real_gpu PROPERTIES SKIP_REGULAR_EXPRESSION "PASSED  \\] 0 tests")

foreach(name avx2 avx512)
  if(TARGET thalweg_${name})
    add_test(NAME isa_symbols_${name} COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -Dname=${name}
             "-Dobjects=$<TARGET_OBJECTS:thalweg_${name}>" -P ${CMAKE_CURRENT_SOURCE_DIR}/isa_symbols.cmake)
  endif()
endforeach()
