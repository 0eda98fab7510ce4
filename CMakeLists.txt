cmake_minimum_required(VERSION 3.25)
project(caravan VERSION 0.1.0 LANGUAGES C)

set(CARAVAN_SANITIZE 0 CACHE STRING "1 for AddressSanitizer and UndefinedBehaviorSanitizer; thread for ThreadSanitizer")
option(CARAVAN_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/lib)

if(APPLE)
  set(FOREIGN_SYSTEM linux)
else()
  set(FOREIGN_SYSTEM macos)
endif()

add_compile_options(-Wall -Wextra -Wshadow -Wstrict-prototypes -Wvla $<$<BOOL:${CARAVAN_WERROR}>:-Werror>)
add_compile_definitions(_GNU_SOURCE CARAVAN_VERSION="${PROJECT_VERSION}")
include_directories(src)
if(CARAVAN_SANITIZE)
  set(CMAKE_C_FLAGS_RELWITHDEBINFO "-O1 -g1") # far quicker to compile
endif()
if(CARAVAN_SANITIZE STREQUAL "thread")
  add_compile_options(-fsanitize=thread)
  add_link_options(-fsanitize=thread)
elseif(CARAVAN_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Threads REQUIRED)
find_package(OpenSSL 3 REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_path(VERBS_INCLUDE_DIR infiniband/verbs.h HINTS ${CMAKE_SOURCE_DIR}/.deps/envs/verbs/include REQUIRED)
find_path(JANSSON_INCLUDE_DIR jansson.h REQUIRED)
find_library(JANSSON_LIBRARY jansson REQUIRED)
include(cmake/llama_cpp.cmake)

add_library(json_api INTERFACE)
target_include_directories(json_api SYSTEM INTERFACE ${JANSSON_INCLUDE_DIR})
target_link_libraries(json_api INTERFACE ${JANSSON_LIBRARY})

find_path(HTTP_INCLUDE_DIR microhttpd.h REQUIRED)
find_library(HTTP_LIBRARY microhttpd REQUIRED)
add_library(http_api INTERFACE)
target_include_directories(http_api SYSTEM INTERFACE ${HTTP_INCLUDE_DIR})
target_link_libraries(http_api INTERFACE ${HTTP_LIBRARY})

# Bonjour is part of the C library on macOS.
add_library(mdns_api INTERFACE)
if(NOT APPLE)
  find_path(AVAHI_INCLUDE_DIR avahi-core/core.h HINTS ${CMAKE_SOURCE_DIR}/.deps/envs/mdns/include REQUIRED)
  find_library(AVAHI_CORE_LIBRARY avahi-core HINTS ${AVAHI_INCLUDE_DIR}/../lib REQUIRED)
  find_library(AVAHI_COMMON_LIBRARY avahi-common HINTS ${AVAHI_INCLUDE_DIR}/../lib REQUIRED)
  target_compile_options(mdns_api INTERFACE -idirafter${AVAHI_INCLUDE_DIR})
  target_link_libraries(mdns_api INTERFACE ${AVAHI_CORE_LIBRARY} ${AVAHI_COMMON_LIBRARY})
endif()

# Searched last, since that folder also holds the headers of rdma-core's own dependencies.
add_library(verbs_api INTERFACE)
target_compile_options(verbs_api INTERFACE -idirafter${VERBS_INCLUDE_DIR})

add_subdirectory(src)
include(cmake/relocatable.cmake)
add_subdirectory(bench)

# The tests need libllama, which a tree that has only ggml lacks.
if(LLAMA_LIBRARY OR NOT LLAMA_CPP)
  enable_testing()
  add_subdirectory(tests)
endif()
