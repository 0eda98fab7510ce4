include_directories(.)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/tests)

add_subdirectory(cpu)
add_subdirectory(fuzz)
add_subdirectory(softroce)
add_subdirectory(support)
add_subdirectory(unit)
