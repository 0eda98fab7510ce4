# Usage: cmake -DPROGRAMS=LIST -DMODULES=LIST -P needed_libraries.cmake
# Prints, on stderr, every shared library that the loader would map for those files. A GPU's driver may be missing.
file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${PROGRAMS} MODULES ${MODULES}
  RESOLVED_DEPENDENCIES_VAR found UNRESOLVED_DEPENDENCIES_VAR missing CONFLICTING_DEPENDENCIES_PREFIX several)
foreach(name IN LISTS several_FILENAMES)
  list(APPEND found ${several_${name}})
endforeach()
list(JOIN found "\n" lines)
message("${lines}")
