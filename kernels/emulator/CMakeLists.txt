# The library that modules built with emulate=True link. It has no soname, so each names it by path.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(opbridge_emulator SHARED ${sources})
set_target_properties(opbridge_emulator PROPERTIES
                      CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON NO_SONAME ON)
target_include_directories(opbridge_emulator PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(opbridge_emulator PRIVATE opbridge::kit)
# A fortified longjmp will not change stacks. -Bsymbolic keeps a module's instrumented copy of a
# standard template out of the emulator, and nodelete keeps the threads' stacks for the next module.
target_compile_options(opbridge_emulator PRIVATE -U_FORTIFY_SOURCE)
target_link_options(opbridge_emulator PRIVATE LINKER:-Bsymbolic-functions LINKER:-z,nodelete)
opbridge_compile_by_folder(opbridge_emulator)
install(TARGETS opbridge_emulator DESTINATION lib)

# The toolkit's headers that add nothing to cuda_runtime.h here, and those that are refused.
set(toolkit ${OPBRIDGE_STAGED_INCLUDE}/opbridge/emulator/toolkit)
foreach(header cuda.h cuda_runtime_api.h device_launch_parameters.h vector_functions.h vector_types.h)
  file(CONFIGURE OUTPUT ${toolkit}/${header} CONTENT "#include <cuda_runtime.h>\n")
endforeach()
foreach(header cooperative_groups.h cub/cub.cuh cublasLt.h cublas_v2.h cuda/atomic cuda/barrier
               cuda/pipeline cuda_fp8.h cuda_pipeline.h cudnn.h cufft.h curand.h curand_kernel.h
               cusparse.h mma.h nccl.h)
  file(CONFIGURE OUTPUT ${toolkit}/${header} CONTENT "#error \"<${header}> is not emulated\"\n")
endforeach()
