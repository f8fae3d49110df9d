# Embeds templates/ in KERNJIT_EMBEDDED_TEMPLATES, a source file that defines jit::template_files().

file(GLOB_RECURSE templates CONFIGURE_DEPENDS templates/*.hpp templates/*.cuh)
set(KERNJIT_EMBEDDED_TEMPLATES ${PROJECT_BINARY_DIR}/generated/templates.cpp)
add_custom_command(
  OUTPUT ${KERNJIT_EMBEDDED_TEMPLATES}
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/templates "-DFILES=${templates}"
          -DOUTPUT=${KERNJIT_EMBEDDED_TEMPLATES} -P ${CMAKE_CURRENT_LIST_DIR}/embed.cmake
  DEPENDS ${templates} ${CMAKE_CURRENT_LIST_DIR}/embed.cmake
  COMMENT "Embedding templates"
  VERBATIM)
