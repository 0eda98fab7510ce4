add_executable(machine-limits limits/main.c limits/multiply.c limits/read.c limits/team.c)
target_link_libraries(machine-limits PRIVATE Threads::Threads)
target_compile_options(machine-limits PRIVATE -O3)
set_target_properties(machine-limits PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

# For tools/network.py, which the tests use too.
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  add_executable(packet-delay ${PROJECT_SOURCE_DIR}/tools/packet_delay.c)
  target_link_libraries(packet-delay PRIVATE caravan_base)
  set_target_properties(packet-delay PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endif()

add_executable(product-speeds products.c)
target_link_libraries(product-speeds PRIVATE cpu_test_support)
target_include_directories(product-speeds PRIVATE ${PROJECT_SOURCE_DIR}/tests)
set_target_properties(product-speeds PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
