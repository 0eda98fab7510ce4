# The CPU engine. The sources in kernels/ are compiled once for each instruction set, against the
# primitives.h in that set's folder.
file(GLOB engine_sources CONFIGURE_DEPENDS *.c ops/*.c)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  list(APPEND engine_sources neon/detect_linux.c neon/detect_macos.c)
endif()
list(FILTER engine_sources EXCLUDE REGEX "_${FOREIGN_SYSTEM}\\.c$")
file(GLOB kernel_sources CONFIGURE_DEPENDS kernels/*.c)
add_library(caravan_cpu STATIC ${engine_sources})
target_link_libraries(caravan_cpu PUBLIC caravan_base)

option(CARAVAN_SLOW_KERNELS "Leave the kernels unspecialised, for a build that is never run" OFF)

function(caravan_instruction_set name)
  add_library(caravan_cpu_${name} OBJECT ${kernel_sources})
  target_include_directories(caravan_cpu_${name} PRIVATE ${name})
  target_link_libraries(caravan_cpu_${name} PRIVATE ggml_api)
  # The kernels are templates that only an optimiser specialises, and tracking their variables for a
  # debugger would triple the build. Their tiles must round alike, so the compiler may not fuse
  # multiplications and additions by itself.
  target_compile_options(caravan_cpu_${name} PRIVATE -O2 -g1 -ffp-contract=off ${ARGN})
  if(CARAVAN_SANITIZE)
    target_compile_options(caravan_cpu_${name} PRIVATE -O1 -DUNSPECIALISED)
  elseif(CARAVAN_SLOW_KERNELS)
    target_compile_options(caravan_cpu_${name} PRIVATE -O0 -DUNSPECIALISED)
  endif()
  string(TOUPPER ${name} upper_name)
  target_compile_definitions(caravan_cpu PRIVATE HAVE_${upper_name})
  target_sources(caravan_cpu PRIVATE $<TARGET_OBJECTS:caravan_cpu_${name}>)
endfunction()

caravan_instruction_set(portable -DKEEP_LOOPS)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  caravan_instruction_set(avx2 -mavx2 -mfma -mf16c)
  caravan_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # Compilers for macOS assume the dot product. Before it allocates registers, GCC would move a tile's loads so
  # far ahead that they spill.
  caravan_instruction_set(neon $<$<NOT:$<PLATFORM_ID:Darwin>>:-march=armv8.2-a+dotprod>
                          $<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>)
endif()
