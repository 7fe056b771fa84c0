# The limit, which benchmarks/limit.py loads. It is built for this very processor.
add_library(thalweg_limit MODULE limit.cpp)
thalweg_internal(thalweg_limit)
target_compile_options(thalweg_limit PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-O3;-march=native>")
target_link_libraries(thalweg_limit PRIVATE OpenMP::OpenMP_CXX)
if(thalweg_has_cuda)
  target_sources(thalweg_limit PRIVATE limit.cu)
  set_target_properties(thalweg_limit PROPERTIES CUDA_STANDARD 17)
endif()
