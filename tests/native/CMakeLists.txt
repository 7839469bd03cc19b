# The layers against plain loops, with neither Python nor XLA. test_native.py builds and runs this.
cmake_minimum_required(VERSION 3.26)
project(native_tests LANGUAGES CXX)

find_package(Threads REQUIRED)
if(PROJECT_IS_TOP_LEVEL)
  add_subdirectory(../../ffi ffi)
endif()

add_executable(native_tests
  main.cc buffer.cc harness.cc
  attention_test.cc batch_norm_test.cc blocking_test.cc brgemm_test.cc cores_test.cc dense_test.cc epilogue_oracle.cc
  gemm_test.cc recurrent_oracle.cc recurrent_test.cc row_norm_test.cc scan_test.cc sparse_test.cc team_test.cc
  window_test.cc)
target_link_libraries(native_tests PRIVATE layers Threads::Threads)
set_target_properties(native_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})

if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  target_sources(native_tests PRIVATE emulator.cc tiles_test.cc)
  target_compile_definitions(native_tests PRIVATE HAS_EMULATOR)
endif()
