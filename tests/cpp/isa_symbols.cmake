# Fails if code built for one instruction set could be linked into callers built for another.
execute_process(COMMAND ${NM} --defined-only --extern-only ${objects} OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [TW] [^\n]+" functions "${symbols}")
list(FILTER functions EXCLUDE REGEX "${name}|__clang_call_terminate")
if(functions OR NOT symbols MATCHES "${name}_loops")
  message(FATAL_ERROR "The ${name} object has code outside its namespace, or no kernels: ${functions}")
endif()
