add_library(apple-rules MODULE apple_rules.c)
target_link_libraries(apple-rules PRIVATE verbs_api ${CMAKE_DL_LIBS})
set_target_properties(apple-rules PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})

add_executable(rule-breaker rule_breaker.c)
target_link_libraries(rule-breaker PRIVATE caravan_link)
