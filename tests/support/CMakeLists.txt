# Programs that the Python tests run.
find_library(LLAMA_LIBRARY llama REQUIRED)
add_executable(driver driver/main.c driver/buffers.c driver/models.c)
target_link_libraries(driver PRIVATE caravan_base ${LLAMA_LIBRARY})

add_library(mock-gpu MODULE mock_gpu.c)
target_link_libraries(mock-gpu PRIVATE caravan_base)

add_library(client-aids MODULE drain_log.c plain_arenas.c)
target_link_libraries(client-aids PRIVATE ${CMAKE_DL_LIBS})
target_compile_definitions(client-aids PRIVATE IS_SANITIZED=$<BOOL:${CARAVAN_SANITIZE}>)

set_target_properties(mock-gpu client-aids PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})

if(LINUX)
  add_library(faulty-disk MODULE faulty_disk.c)
  target_link_libraries(faulty-disk PRIVATE ggml_api)
  add_library(trespasser MODULE trespasser.c)
  target_link_libraries(trespasser PRIVATE ggml_api)
  set_target_properties(faulty-disk trespasser PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
endif()

add_library(other-ggml MODULE other_ggml.c)
target_link_libraries(other-ggml PRIVATE ggml_api)
set_target_properties(other-ggml PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
