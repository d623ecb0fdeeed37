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

# Compiles each folder of a target as one translation unit, so that large headers are parsed once.
# A folder's files must then not repeat a name in their unnamed namespaces.
function(opbridge_compile_by_folder target)
  # Relative paths let ccache serve one checkout's objects to another.
  set_target_properties(${target} PROPERTIES
                        UNITY_BUILD ON UNITY_BUILD_MODE GROUP UNITY_BUILD_RELOCATABLE ON)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()
