# Fuzz targets; tests/fuzz/run builds and runs them. Other builds only compile them, which needs no clang.
option(CARAVAN_FUZZ "Link the fuzz targets with libFuzzer" OFF)

add_library(fuzz_scene STATIC scene.c stock_requests.c)
target_link_libraries(fuzz_scene PUBLIC caravan_wire)

add_executable(test_stock test_stock.c)
target_link_libraries(test_stock PRIVATE fuzz_scene test_workers)
add_test(NAME test_stock COMMAND test_stock)
set_tests_properties(test_stock PROPERTIES TIMEOUT 300)

add_executable(fuzz_seeds seeds.c)
target_link_libraries(fuzz_seeds PRIVATE fuzz_scene)
add_custom_target(fuzzers DEPENDS fuzz_seeds)

file(GLOB targets CONFIGURE_DEPENDS fuzz_*.c)
foreach(source IN LISTS targets)
  cmake_path(GET source STEM name)
  if(CARAVAN_FUZZ)
    add_executable(${name} ${source})
    target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(${name} OBJECT ${source})
  endif()
  target_link_libraries(${name} PRIVATE fuzz_scene)
  add_dependencies(fuzzers ${name})
endforeach()
target_sources(fuzz_graph PRIVATE execution.c)
target_link_libraries(fuzz_graph PRIVATE caravan_cpu)
