# find_package(opbridge): the target opbridge::kit, and the function opbridge_add_module.

if(NOT TARGET opbridge::kit)
  get_filename_component(opbridge_INCLUDE_DIR ${CMAKE_CURRENT_LIST_DIR}/../include ABSOLUTE)
  add_library(opbridge::kit INTERFACE IMPORTED)
  target_include_directories(opbridge::kit INTERFACE ${opbridge_INCLUDE_DIR})
  target_compile_features(opbridge::kit INTERFACE cxx_std_20)
endif()

include(${CMAKE_CURRENT_LIST_DIR}/OpbridgeAddModule.cmake)
if(graphs IN_LIST opbridge_FIND_COMPONENTS)
  include(${CMAKE_CURRENT_LIST_DIR}/OpbridgeGraphs.cmake)
endif()
