# One static library per folder. A folder links only folders listed before it.
function(caravan_folder name)
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.c)
  add_library(caravan_${name} STATIC ${sources})
  target_link_libraries(caravan_${name} PUBLIC ${ARGN})
endfunction()

caravan_folder(base ggml_api Threads::Threads m)
add_subdirectory(cpu)
