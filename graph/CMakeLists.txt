file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/cpu/vector/[^/]*$")
add_library(opbridge_graph STATIC ${sources})
set_target_properties(opbridge_graph PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_link_libraries(opbridge_graph PUBLIC opbridge_kernels PRIVATE opbridge_json)
opbridge_compile_by_folder(opbridge_graph)
add_subdirectory(cpu)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS codegen/cuda_preamble.cuh)
file(READ codegen/cuda_preamble.cuh preamble)
file(CONFIGURE OUTPUT cuda_preamble_text.h @ONLY CONTENT
     "inline constexpr char kCudaPreambleText[] = R\"cuda(@preamble@)cuda\";\n")
set_source_files_properties(codegen/cuda_kernel.cpp PROPERTIES
                            INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR})
