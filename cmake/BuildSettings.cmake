# Warnings, sanitizers and ccache, for everything that this project builds.

find_program(OPBRIDGE_CCACHE ccache)
if(OPBRIDGE_CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${OPBRIDGE_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${OPBRIDGE_CCACHE})
endif()

add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

if(OPBRIDGE_SANITIZE)
  add_compile_options(-fsanitize=${OPBRIDGE_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${OPBRIDGE_SANITIZE})
endif()
