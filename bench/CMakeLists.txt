add_executable(machine-limits limits/main.c limits/multiply.c limits/read.c limits/team.c)
target_link_libraries(machine-limits PRIVATE Threads::Threads)
target_compile_options(machine-limits PRIVATE -O3)
set_target_properties(machine-limits PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
