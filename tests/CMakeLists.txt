include(FetchContent)
FetchContent_Declare(googletest
  URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
  FIND_PACKAGE_ARGS NAMES GTest)
set(INSTALL_GTEST OFF)
FetchContent_MakeAvailable(googletest)

add_library(opbridge_test_support INTERFACE)
target_link_libraries(opbridge_test_support INTERFACE opbridge_graph GTest::gmock GTest::gtest_main)
target_compile_definitions(opbridge_test_support INTERFACE
  OPBRIDGE_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
  OPBRIDGE_TEST_MODULES="${CMAKE_CURRENT_BINARY_DIR}/modules")

# Every source in a `modules` folder becomes a kernel module of the same name.
add_custom_target(opbridge_test_modules)
file(GLOB module_sources CONFIGURE_DEPENDS kernels/modules/*.c* graph/modules/*.c*)
foreach(source IN LISTS module_sources)
  get_filename_component(name ${source} NAME_WE)
  opbridge_add_module(${name} ${source})
  set_target_properties(${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY modules)
  add_dependencies(opbridge_test_modules ${name})
endforeach()

# One test program from the *_test.cpp files of a folder.
function(opbridge_add_tests name folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*_test.cpp)
  add_executable(${name} ${sources})
  target_link_libraries(${name} PRIVATE opbridge_test_support)
  target_compile_options(${name} PRIVATE $<$<CONFIG:Release>:-O1>)
  opbridge_compile_by_folder(${name})
  add_dependencies(${name} opbridge_test_modules)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
endfunction()

opbridge_add_tests(kernels_test kernels)
opbridge_add_tests(graph_test graph)
add_subdirectory(kernels/simd)
opbridge_add_tests(native_test graph/native)

if(OPBRIDGE_CUDA_INCLUDE)
  # It has the driver's name, so that opening the driver finds it in the one program that links it.
  add_library(recording_driver SHARED cuda/recording_driver.cpp)
  set_target_properties(recording_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                                                    LIBRARY_OUTPUT_DIRECTORY recording_driver)
  target_include_directories(recording_driver PRIVATE ${PROJECT_SOURCE_DIR})
  target_include_directories(recording_driver SYSTEM PRIVATE ${OPBRIDGE_CUDA_INCLUDE})
  opbridge_add_tests(cuda_test cuda)
  target_link_libraries(cuda_test PRIVATE recording_driver)
  # For NVRTC.
  set_target_properties(cuda_test PROPERTIES BUILD_RPATH ${OPBRIDGE_CUDA_INCLUDE}/../lib64)
endif()
