find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS
                    module.cpp options.cpp plane.cpp reader.cpp slots.cpp stepper.cpp torch.cpp)
thalweg_internal(_core)
set_target_properties(_core nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(_core PRIVATE thalweg)
if(LINUX)
  target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)  # Exports nothing of the engine.
endif()
install(TARGETS _core LIBRARY DESTINATION thalweg)
