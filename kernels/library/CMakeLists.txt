file(GLOB sources CONFIGURE_DEPENDS cpu/*.cpp)
opbridge_add_module(opbridge_ops CPU_LEVELS 3 4 SOURCES ${sources})
target_include_directories(opbridge_ops PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_options(opbridge_ops PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-math-errno>)
install(TARGETS opbridge_ops DESTINATION lib)

if(OPBRIDGE_HAS_CUDA)
  include(cuda/Architectures.cmake)
  set(wanted "$ENV{TORCH_CUDA_ARCH_LIST}")
  if(NOT wanted)
    set(wanted "8.0 9.0+PTX")
  endif()
  opbridge_cuda_architectures("${wanted}" architectures)

  file(GLOB cuda_sources CONFIGURE_DEPENDS cuda/*.cu)
  target_sources(opbridge_ops PRIVATE ${cuda_sources})
  # The static runtime looks for the driver on first use, so the module loads without one.
  set_target_properties(opbridge_ops PROPERTIES CUDA_ARCHITECTURES "${architectures}"
                                                CUDA_RUNTIME_LIBRARY Static)
  # A register spill fails a tested build only, since a user's toolkit may allocate differently.
  if(OPBRIDGE_BUILD_TESTS)
    target_compile_options(opbridge_ops PRIVATE
      "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills,--warning-as-error>")
  endif()
endif()
