file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/native/vector/[^/]*$")
add_library(opbridge_graph STATIC ${sources})
set_target_properties(opbridge_graph PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_link_libraries(opbridge_graph PUBLIC opbridge_kernels PRIVATE opbridge_json)
opbridge_compile_by_folder(opbridge_graph)
add_subdirectory(offload/native)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS codegen/cuda/cuda_preamble.cuh)
file(READ codegen/cuda/cuda_preamble.cuh preamble)
file(CONFIGURE OUTPUT cuda_preamble_text.h @ONLY CONTENT
     "inline constexpr char kCudaPreambleText[] = R\"cuda(@preamble@)cuda\";\n")

# The text of every kit header that a generated CPU kernel includes, directly or not.
set(unread opbridge/detail/fused.h)
set(read "")
set(headers "")
while(unread)
  list(POP_FRONT unread name)
  list(APPEND read ${name})
  set(path ${PROJECT_SOURCE_DIR}/kernels/include/${name})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  file(READ ${path} text)
  string(APPEND headers "{\"${name}\", R\"kit(${text})kit\"},\n")
  string(REGEX MATCHALL "#include <opbridge/[^>]+" included "${text}")
  list(TRANSFORM included REPLACE "#include <" "")
  list(APPEND unread ${included})
  list(REMOVE_DUPLICATES unread)
  list(REMOVE_ITEM unread ${read})
endwhile()
file(CONFIGURE OUTPUT fused_headers_text.h @ONLY CONTENT
     "inline constexpr const char* kFusedHeaders[][2] = {\n@headers@};\n")

set_source_files_properties(codegen/cuda/cuda_kernel.cpp codegen/cpu/cpu_target.cpp PROPERTIES
                            INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR})
