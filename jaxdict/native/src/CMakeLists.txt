# The CPU kernels. The library is loaded by ctypes, so it needs nothing of Python.

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
  "import importlib.metadata as m; d = m.distribution('jaxlib'); print(d.version, d.locate_file('jaxlib'), sep=';')"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
list(POP_FRONT jaxlib jaxlib_version jaxlib_folder)

# pip puts jaxlib in a new place for each build. A copy that changes only with its contents spares a rebuild.
foreach(header api.h c_api.h ffi.h)
  configure_file("${jaxlib_folder}/include/xla/ffi/api/${header}" "include/xla/ffi/api/${header}" COPYONLY)
endforeach()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-ffp-contract=fast -fno-math-errno)

add_library(_kernels MODULE module.cc)
set_target_properties(_kernels PROPERTIES PREFIX "")
target_include_directories(_kernels SYSTEM PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/include")
target_compile_definitions(_kernels PRIVATE JAXDICT_JAXLIB_VERSION="${jaxlib_version}")
target_compile_options(_kernels PRIVATE -O1)

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" is_x86_64)
set(instruction_sets BASELINE)
if(is_x86_64)
  list(APPEND instruction_sets AVX2 AVX512)
endif()

foreach(instructions IN LISTS instruction_sets)
  add_library(${instructions} OBJECT
    lasso.cc omp.cc bayes.cc ksvd.cc support_solve.cc sweep.cc matching.cc combining.cc
    conv/lasso.cc conv/support_solve.cc conv/sums.cc)
  target_compile_definitions(${instructions} PRIVATE JAXDICT_${instructions})
  target_link_libraries(_kernels PRIVATE ${instructions})
endforeach()
# Their inner loops are written in vectors already, so more optimisation only takes longer to compile.
set_source_files_properties(conv/support_solve.cc conv/sums.cc PROPERTIES COMPILE_OPTIONS -O2)
if(is_x86_64) # Only processors from before AVX2 run this copy, and it compiles in half the time.
  target_compile_options(BASELINE PRIVATE -O2)
endif()

install(TARGETS _kernels DESTINATION jaxdict/native)
