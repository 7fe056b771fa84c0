# The front end is built again, instrumented. The linker then takes only the engine from the library.
file(GLOB api_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/standalone/*.cpp ${PROJECT_SOURCE_DIR}/src/engine/*.cpp)
list(FILTER api_sources INCLUDE REGEX "/(average|optimizer|optimizer_state|state_file|tensors|version_1)\\.cpp$")
add_executable(thalweg_fuzz state_file_fuzz.cpp ${api_sources})
thalweg_internal(thalweg_fuzz)
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
target_compile_options(thalweg_fuzz PRIVATE -O1 -gline-tables-only ${sanitizers})
target_link_options(thalweg_fuzz PRIVATE ${sanitizers})
target_link_libraries(thalweg_fuzz PRIVATE thalweg)
