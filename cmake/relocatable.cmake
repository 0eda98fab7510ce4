# The target `relocatable` links Caravan again, in BUILD/relocatable/, to find its libraries in ../vendor/ rather
# than in the checkout. scripts/package.py fills that folder, which mirrors .deps/.
set(origin "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
get_cmake_property(settings CACHE_VARIABLES)
list(FILTER settings INCLUDE REGEX "_LIBRARY$")
foreach(setting IN LISTS settings)
  if("$CACHE{${setting}}" MATCHES "/\\.deps/((envs/[^/]+/)?lib)/[^/]+$")
    list(APPEND folders "${origin}/../vendor/${CMAKE_MATCH_1}")
  endif()
endforeach()
list(REMOVE_DUPLICATES folders)
list(SORT folders ORDER DESCENDING)
list(PREPEND folders ${OWN_LIBRARY_FOLDER})

add_executable(caravan-relocatable $<TARGET_OBJECTS:caravan>)
add_library(ggml-caravan-relocatable MODULE $<TARGET_OBJECTS:ggml-caravan>)
foreach(name caravan ggml-caravan)
  foreach(property LINK_LIBRARIES LINK_OPTIONS)
    get_property(value TARGET ${name} PROPERTY ${property})
    set_property(TARGET ${name}-relocatable PROPERTY ${property} "${value}")
  endforeach()
  set_target_properties(${name}-relocatable PROPERTIES
    OUTPUT_NAME ${name}
    LINKER_LANGUAGE C
    RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/relocatable/bin
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/relocatable/lib
    BUILD_WITH_INSTALL_RPATH ON
    INSTALL_RPATH "${folders}")
  add_dependencies(${name}-relocatable ${name})
endforeach()
add_custom_target(relocatable DEPENDS caravan-relocatable ggml-caravan-relocatable)
