add_library(test_workers STATIC workers.c)
target_link_libraries(test_workers PUBLIC caravan_link caravan_store)
target_compile_definitions(test_workers PRIVATE
  CARAVAN_PROGRAM="$<TARGET_FILE:caravan>" CARAVAN_PLUGIN="$<TARGET_FILE:ggml-caravan>")
add_dependencies(test_workers caravan)

file(GLOB tests CONFIGURE_DEPENDS test_*.c)
foreach(source IN LISTS tests)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_workers)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)
endforeach()
