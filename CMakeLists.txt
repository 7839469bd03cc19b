cmake_minimum_required(VERSION 3.26)
project(jax_xsmm LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)

# CMake's own search would first find the packages of the environment that is being installed into, not the build's.
function(ask_python result module expression)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import ${module}; print(${expression})"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${result} ${answer} PARENT_SCOPE)
endfunction()
ask_python(nanobind_DIR nanobind "nanobind.cmake_dir()")
ask_python(JAXLIB_DIR jaxlib "jaxlib.__path__[0]")
ask_python(JAXLIB_VERSION jaxlib "jaxlib.__version__")
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(ffi)

nanobind_add_module(_extension STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
  ffi/module.cc ffi/xla/activation.cc ffi/xla/call.cc ffi/xla/kernel_operand.cc ffi/xla/targets.cc
  ffi/xla/attention_handlers.cc ffi/xla/batch_norm_handlers.cc ffi/xla/brgemm_handler.cc ffi/xla/chain_handlers.cc
  ffi/xla/dense_handlers.cc ffi/xla/random_handler.cc ffi/xla/recurrent_handlers.cc ffi/xla/row_norm_handlers.cc
  ffi/xla/scan_handlers.cc ffi/xla/window_handlers.cc)
target_include_directories(_extension SYSTEM PRIVATE ${JAXLIB_DIR}/include)
target_compile_definitions(_extension PRIVATE JAX_XSMM_JAXLIB_VERSION="${JAXLIB_VERSION}")
target_link_libraries(_extension PRIVATE layers)
install(TARGETS _extension LIBRARY DESTINATION jax_xsmm)

option(JAX_XSMM_NATIVE_TESTS "Also link the native tests, from the same objects as the extension")
if(JAX_XSMM_NATIVE_TESTS)
  add_subdirectory(tests/native)
endif()
