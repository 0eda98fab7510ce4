# Tests of the CPU engine. `cpu_kernels_test --time` also times every kernel.
add_library(cpu_test_support STATIC samples.c scene.c)
target_link_libraries(cpu_test_support PUBLIC caravan_cpu)

# For scripts/check-arm.
add_executable(lend-ggml emulated/lend_ggml.c)
target_link_libraries(lend-ggml PRIVATE caravan_base)

foreach(name engine kernels layouts ops pool sparse)
  add_executable(cpu_${name}_test ${name}_test.c)
  target_link_libraries(cpu_${name}_test PRIVATE cpu_test_support)
  add_test(NAME cpu_${name} COMMAND cpu_${name}_test)
  set_tests_properties(cpu_${name} PROPERTIES ENVIRONMENT "KMP_BLOCKTIME=0;OMP_WAIT_POLICY=passive")
endforeach()
# These run under emulation too, from a build that is otherwise not optimised.
set_source_files_properties(kernels_test.c samples.c PROPERTIES COMPILE_OPTIONS -O2)
