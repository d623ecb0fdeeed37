file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(opbridge_graph STATIC ${sources})
set_target_properties(opbridge_graph PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_link_libraries(opbridge_graph PUBLIC opbridge_kernels PRIVATE opbridge_json)
