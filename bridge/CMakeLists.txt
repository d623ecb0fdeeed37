# PyTorch's own CMake package is not used: it demands a CUDA toolkit whenever PyTorch has CUDA.
file(STRINGS ${OPBRIDGE_TORCH_DIR}/version.py version_line REGEX "^__version__")
string(REGEX MATCH "[0-9]+\\.[0-9]+" torch_version "${version_line}")
if(torch_version VERSION_LESS 2.11)
  message(FATAL_ERROR "opbridge needs PyTorch 2.11 or newer, but found ${torch_version}.")
endif()

add_library(opbridge_torch INTERFACE)
target_include_directories(opbridge_torch SYSTEM INTERFACE ${OPBRIDGE_TORCH_DIR}/include)
target_compile_definitions(opbridge_torch INTERFACE AT_PER_OPERATOR_HEADERS)
target_link_directories(opbridge_torch INTERFACE ${OPBRIDGE_TORCH_DIR}/lib)
target_link_libraries(opbridge_torch INTERFACE c10 torch_cpu)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

file(GLOB scripts CONFIGURE_DEPENDS hooks/*.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${scripts})
foreach(script IN LISTS scripts)
  cmake_path(GET script STEM name)
  file(READ ${script} text)
  string(APPEND hook_scripts "{\"_opbridge_${name}\", R\"python(${text})python\"},\n")
endforeach()
file(CONFIGURE OUTPUT hook_scripts.inc @ONLY CONTENT "@hook_scripts@")

file(GLOB sources CONFIGURE_DEPENDS formulas/*.cpp graphs/*.cpp hooks/*.cpp host/*.cpp ops/*.cpp steps/*.cpp)
add_library(opbridge_core SHARED ${sources})
target_include_directories(opbridge_core PUBLIC ${PROJECT_SOURCE_DIR} include PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(opbridge_core PUBLIC opbridge_torch opbridge::kit PRIVATE opbridge_graph opbridge_json)
# Compiled for OpenMP but not linked to it: the calls must reach the runtime that PyTorch loaded, or
# there would be two pools of threads.
target_compile_options(opbridge_core PRIVATE -fopenmp)
opbridge_compile_by_folder(opbridge_core)

add_library(opbridge SHARED plugin/plugin.cpp)
target_compile_definitions(opbridge PRIVATE OPBRIDGE_TORCH_VERSION="${torch_version}")
target_link_libraries(opbridge PRIVATE opbridge_torch ${CMAKE_DL_LIBS})

if(OPBRIDGE_CUDA_INCLUDE AND EXISTS ${OPBRIDGE_TORCH_DIR}/lib/libc10_cuda.so)
  add_library(opbridge_cuda MODULE cuda/capture_pool.cpp)
  target_include_directories(opbridge_cuda PRIVATE ${PROJECT_SOURCE_DIR})
  target_include_directories(opbridge_cuda SYSTEM PRIVATE ${OPBRIDGE_CUDA_INCLUDE})
  # Its one reference to torch_cuda is weak, which would not count as a need.
  target_link_libraries(opbridge_cuda PRIVATE -Wl,--no-as-needed opbridge_torch c10_cuda torch_cuda)
  set_target_properties(opbridge_cuda PROPERTIES INSTALL_RPATH "$ORIGIN/../../torch/lib")
  install(TARGETS opbridge_cuda DESTINATION lib)
endif()

add_library(opbridge_tvm_system_library STATIC system_library/tvm_names.cpp)

file(GLOB sources CONFIGURE_DEPENDS binding/*.cpp)
Python_add_library(_native MODULE WITH_SOABI ${sources})
target_link_libraries(_native PRIVATE opbridge_core torch_python)
opbridge_compile_by_folder(_native)

set_target_properties(opbridge opbridge_core _native PROPERTIES
                      INSTALL_RPATH "$ORIGIN;$ORIGIN/lib;$ORIGIN/../../torch/lib;$ORIGIN/../../tvm_ffi/lib;$ORIGIN/../../nvidia/cu13/lib;$ORIGIN/../../nvidia/cuda_nvrtc/lib")
file(CONFIGURE OUTPUT _build_info.py CONTENT "TORCH_VERSION = \"${torch_version}\"\n")
install(TARGETS opbridge opbridge_core opbridge_tvm_system_library DESTINATION lib)
install(DIRECTORY include/ DESTINATION include)
configure_file(${PROJECT_SOURCE_DIR}/cmake/OpbridgeGraphs.cmake.in OpbridgeGraphs.cmake @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/OpbridgeGraphs.cmake DESTINATION cmake)
install(TARGETS _native DESTINATION .)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_build_info.py DESTINATION .)
