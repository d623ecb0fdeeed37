add_library(opbridge_kit INTERFACE)
add_library(opbridge::kit ALIAS opbridge_kit)
target_include_directories(opbridge_kit INTERFACE include)
target_include_directories(opbridge_kit SYSTEM INTERFACE ${OPBRIDGE_STAGED_INCLUDE})

file(GLOB sources CONFIGURE_DEPENDS base/*.cpp loader/*.cpp signature/*.cpp)
add_library(opbridge_kernels STATIC ${sources})
set_target_properties(opbridge_kernels PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_include_directories(opbridge_kernels PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(opbridge_kernels PUBLIC opbridge::kit ${CMAKE_DL_LIBS} PRIVATE opbridge_json)

if(OPBRIDGE_BUILD_LIBRARY)
  add_subdirectory(library)
endif()
