# Finds the llama.cpp to build against: the user's own in LLAMA_CPP, or else the package on CMAKE_PREFIX_PATH.
# Defines the target ggml_api and LLAMA_BIN_DIR, and writes llama_cpp_facts.h.
set(LLAMA_CPP "" CACHE PATH "A built source tree or an install prefix of llama.cpp")

# The value that a file of CMake code gives to `name`.
function(read_setting file name variable)
  file(STRINGS ${file} line REGEX "^set\\(${name} " LIMIT_COUNT 1)
  string(REGEX REPLACE "^set\\(${name} +\"?([^\"]*)\"?\\).*" "\\1" text "${line}")
  set(${variable} "${text}" PARENT_SCOPE)
endfunction()

# Packages do not install the header that states the backend API's version, so it is told by a function that came
# with it. ggml_abi_check() compares it with the library's.
function(describe_headers folder)
  file(READ ${folder}/ggml-backend.h text)
  if(text MATCHES "ggml_backend_buft_get_alloc_size_n")
    list(APPEND GGML_DEFINITIONS GGML_ABI_VERSION=3)
  endif()
  if(text MATCHES "bool +mmap_support;")
    list(APPEND GGML_DEFINITIONS GGML_HAS_MMAP_SUPPORT)
  endif()
  set(GGML_DEFINITIONS ${GGML_DEFINITIONS} PARENT_SCOPE)
endfunction()

function(write_facts folder)
  configure_file(${PROJECT_SOURCE_DIR}/cmake/llama_cpp_facts.h.in ${folder}/llama_cpp_facts.h @ONLY ESCAPE_QUOTES)
endfunction()

if(LLAMA_CPP)
  get_filename_component(LLAMA_CPP ${LLAMA_CPP} ABSOLUTE)
  include(cmake/own_llama_cpp.cmake)
else()
  find_path(GGML_INCLUDE_DIR ggml-backend.h REQUIRED)
  find_library(GGML_LIBRARY ggml REQUIRED)
  find_library(GGML_BASE_LIBRARY ggml-base REQUIRED)
  describe_headers(${GGML_INCLUDE_DIR})
  cmake_path(GET GGML_INCLUDE_DIR PARENT_PATH prefix)
  set(LLAMA_BIN_DIR ${prefix}/bin)
  read_setting(${prefix}/lib/cmake/ggml/ggml-config.cmake GGML_VERSION GGML_VERSION)
  file(GLOB record ${prefix}/conda-meta/llama.cpp-*.json)
  string(REGEX REPLACE ".*/llama\\.cpp-([^-]+)-(.+)_h[0-9a-f]+_[0-9]+\\.json" "\\1 (conda-forge's \\2 build)"
    LLAMA_CPP_NAME "${record}")
endif()

# For the next `make`, and for scripts/package.py.
file(WRITE ${CMAKE_BINARY_DIR}/llama-cpp.txt "${LLAMA_CPP}")
write_facts(${CMAKE_BINARY_DIR}/include)
include_directories(${CMAKE_BINARY_DIR}/include)

add_library(ggml_api INTERFACE)
target_include_directories(ggml_api SYSTEM INTERFACE ${GGML_INCLUDE_DIR})
target_compile_definitions(ggml_api INTERFACE ${GGML_DEFINITIONS})
target_link_libraries(ggml_api INTERFACE ${GGML_LIBRARY} ${GGML_BASE_LIBRARY} ${CMAKE_DL_LIBS})
