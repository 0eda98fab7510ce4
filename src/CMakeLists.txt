# One static library per folder. A folder links only folders listed before it. Files named *_linux.c and
# *_macos.c are built for that system alone.
function(caravan_folder name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${name}/*.c)
  list(FILTER sources EXCLUDE REGEX "_${FOREIGN_SYSTEM}\\.c$")
  add_library(caravan_${name} STATIC ${sources})
  target_link_libraries(caravan_${name} PUBLIC ${ARGN})
endfunction()

caravan_folder(base ggml_api Threads::Threads m)
add_subdirectory(cpu)
caravan_folder(wire caravan_base)
caravan_folder(link caravan_wire OpenSSL::SSL OpenSSL::Crypto verbs_api ${CMAKE_DL_LIBS})
caravan_folder(store caravan_wire OpenSSL::Crypto)
target_include_directories(caravan_store SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
caravan_folder(worker caravan_link caravan_store caravan_cpu json_api http_api)
if(NOT APPLE)
  find_path(SECCOMP_INCLUDE_DIR seccomp.h HINTS ${AVAHI_INCLUDE_DIR} REQUIRED)
  find_library(SECCOMP_LIBRARY seccomp HINTS ${SECCOMP_INCLUDE_DIR}/../lib REQUIRED)
  target_compile_options(caravan_worker PRIVATE -idirafter${SECCOMP_INCLUDE_DIR})
  target_link_libraries(caravan_worker PRIVATE ${SECCOMP_LIBRARY})
endif()
caravan_folder(cluster caravan_worker mdns_api ${CMAKE_DL_LIBS})
target_compile_definitions(caravan_cluster PRIVATE LLAMA_BIN_DIR="${LLAMA_BIN_DIR}")
# The loops over activations are written for the compiler to vectorise.
set_source_files_properties(wire/narrowing.c worker/collectives.c PROPERTIES COMPILE_OPTIONS -O3)

file(GLOB client_sources CONFIGURE_DEPENDS client/*.c)
add_library(ggml-caravan MODULE ${client_sources})
target_link_libraries(ggml-caravan PRIVATE caravan_link caravan_store)
# Its threads outlive any attempt to unload it.
target_link_options(ggml-caravan PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:-z,nodelete>)

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.c)
add_executable(caravan ${cli_sources})
target_link_libraries(caravan PRIVATE caravan_cluster)
add_dependencies(caravan ggml-caravan)

# macOS can preload only a shared library, not a module.
add_library(caravan-preload SHARED preload/preload.c)
set_target_properties(caravan-preload PROPERTIES SUFFIX .so)
target_link_libraries(caravan-preload PRIVATE ${CMAKE_DL_LIBS})
add_dependencies(caravan caravan-preload)
