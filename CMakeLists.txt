cmake_minimum_required(VERSION 3.26)
project(jax_xsmm LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)
find_path(XLA_INCLUDE_DIR xla/ffi/api/ffi.h PATH_SUFFIXES jaxlib/include NO_CACHE REQUIRED)

add_subdirectory(ffi)

nanobind_add_module(_extension STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
  ffi/module.cc ffi/xla/call.cc ffi/xla/kernel_operand.cc ffi/xla/targets.cc
  ffi/xla/batch_norm_handlers.cc ffi/xla/brgemm_handler.cc ffi/xla/dense_handlers.cc ffi/xla/recurrent_handlers.cc
  ffi/xla/row_norm_handlers.cc ffi/xla/window_handlers.cc)
target_include_directories(_extension SYSTEM PRIVATE ${XLA_INCLUDE_DIR})
target_link_libraries(_extension PRIVATE layers)
install(TARGETS _extension LIBRARY DESTINATION jax_xsmm)

option(JAX_XSMM_NATIVE_TESTS "Also link the native tests, from the same objects as the extension")
if(JAX_XSMM_NATIVE_TESTS)
  add_subdirectory(tests/native)
endif()
