# Writes OUTPUT, a source file that holds the text of HEADERS, for NVRTC. Those are paths from ROOT.

set(entries "")
foreach(header ${HEADERS})
  file(READ ${ROOT}/${header} text)
  string(REGEX REPLACE "^(include|src)/" "" name ${header})
  string(APPEND entries "{\"${name}\", R\"header(${text})header\"},\n")
endforeach()
foreach(name array cmath cstddef cstdint cstring limits optional span tuple type_traits utility variant)
  string(APPEND entries "{\"${name}\", R\"(#include \"cuda/device/standard.hpp\"\n)\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"cuda/nvrtc.hpp\"
namespace thalweg::cuda {
constexpr Header headers[] = {\n${entries}};
constinit const std::span<const Header> embedded_headers = headers;
}
")
