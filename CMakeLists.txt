cmake_minimum_required(VERSION 3.25)
project(caravan VERSION 0.1.0 LANGUAGES C)

option(CARAVAN_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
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
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Threads REQUIRED)
find_package(OpenSSL 3 REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_path(VERBS_INCLUDE_DIR infiniband/verbs.h HINTS ${CMAKE_SOURCE_DIR}/.deps/envs/verbs/include REQUIRED)
find_path(GGML_INCLUDE_DIR ggml-backend.h REQUIRED)
find_library(GGML_LIBRARY ggml REQUIRED)
find_library(GGML_BASE_LIBRARY ggml-base REQUIRED)
find_path(JANSSON_INCLUDE_DIR jansson.h REQUIRED)
find_library(JANSSON_LIBRARY jansson REQUIRED)
find_program(LLAMA_BENCH llama-bench REQUIRED)
cmake_path(GET LLAMA_BENCH PARENT_PATH LLAMA_BIN_DIR)

add_library(ggml_api INTERFACE)
target_include_directories(ggml_api SYSTEM INTERFACE ${GGML_INCLUDE_DIR})
target_link_libraries(ggml_api INTERFACE ${GGML_LIBRARY} ${GGML_BASE_LIBRARY})

add_library(json_api INTERFACE)
target_include_directories(json_api SYSTEM INTERFACE ${JANSSON_INCLUDE_DIR})
target_link_libraries(json_api INTERFACE ${JANSSON_LIBRARY})

# Searched last, since that folder also holds the headers of rdma-core's own dependencies.
add_library(verbs_api INTERFACE)
target_compile_options(verbs_api INTERFACE -idirafter${VERBS_INCLUDE_DIR})

add_subdirectory(src)
add_subdirectory(bench)

enable_testing()
add_subdirectory(tests)
