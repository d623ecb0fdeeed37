# opbridge_add_module(<name> [<file>...] [CPU_LEVELS <level>...] [SOURCES <file>...])
#
# Builds <name>.so, a kernel module, from C, C++ and CUDA sources. It links neither PyTorch nor
# opbridge. For CUDA sources, enable that language first, with CMake 3.25.2 or newer.
#
# CPU_LEVELS, such as 3 4, compiles the C++ sources again for each x86-64 level. The loader then
# picks the best build that the processor runs. Those sources must have no global variable with a
# constructor, and keep each function that takes no view in an unnamed namespace. Other processors
# ignore it.
function(opbridge_add_module name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;CPU_LEVELS")
  set(sources ${arg_UNPARSED_ARGUMENTS} ${arg_SOURCES})
  add_library(${name} MODULE ${sources})
  set_target_properties(${name} PROPERTIES PREFIX "")
  target_link_libraries(${name} PRIVATE opbridge::kit)
  set(targets ${name})

  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(FILTER sources INCLUDE REGEX "\\.(cpp|cc|cxx)$")
    list(SORT arg_CPU_LEVELS)
    foreach(level IN LISTS arg_CPU_LEVELS)
      set(extra ${name}_v${level})
      add_library(${extra} OBJECT ${sources})
      target_link_libraries(${extra} PRIVATE opbridge::kit)
      target_include_directories(${extra} PRIVATE $<TARGET_PROPERTY:${name},INCLUDE_DIRECTORIES>)
      target_compile_definitions(${extra} PRIVATE OPBRIDGE_EXTRA_CPU_LEVEL
                                                  $<TARGET_PROPERTY:${name},COMPILE_DEFINITIONS>)
      target_compile_options(${extra} PRIVATE $<TARGET_PROPERTY:${name},COMPILE_OPTIONS>
                                              -march=x86-64-v${level})
      # After the baseline objects: of an inline function's copies, the linker keeps the first.
      target_link_libraries(${name} PRIVATE $<TARGET_OBJECTS:${extra}>)
      add_dependencies(${name} ${extra})
      list(APPEND targets ${extra})
    endforeach()
  endif()

  set_target_properties(${targets} PROPERTIES
    POSITION_INDEPENDENT_CODE ON
    CXX_VISIBILITY_PRESET hidden
    CUDA_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON)
  if(CMAKE_CUDA_COMPILER_LOADED)
    target_compile_features(${name} PRIVATE cuda_std_20)
  endif()
endfunction()
