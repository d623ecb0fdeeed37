# Turns a list in the form of TORCH_CUDA_ARCH_LIST, such as "8.0 9.0+PTX" or "Ampere;Hopper", into
# one for CMake's CUDA_ARCHITECTURES.
function(opbridge_cuda_architectures torch_list result)
  if(torch_list STREQUAL "native")
    set(${result} native PARENT_SCOPE)
    return()
  endif()
  # A name comes before those that it starts with.
  foreach(family Kepler+Tesla=3.7 Kepler=3.5+PTX Maxwell+Tegra=5.3 "Maxwell=5.0 5.2+PTX"
                 "Pascal=6.0 6.1+PTX" Volta+Tegra=7.2 Volta=7.0+PTX Turing=7.5+PTX Ampere+Tegra=8.7
                 "Ampere=8.0 8.6+PTX" Ada=8.9+PTX Hopper=9.0+PTX Blackwell+Tegra=11.0
                 "Blackwell=10.0 12.0+PTX" Rubin=10.7+PTX)
    string(REGEX MATCH "(.*)=(.*)" family "${family}")
    string(REPLACE "${CMAKE_MATCH_1}" "${CMAKE_MATCH_2}" torch_list "${torch_list}")
  endforeach()
  string(REGEX MATCHALL "[^ ;]+" entries "${torch_list}")
  set(architectures "")
  foreach(entry IN LISTS entries)
    if(NOT entry MATCHES "^([0-9]+)\\.([0-9][af]?)(\\+PTX)*$")
      message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST has '${entry}'. Give versions, as in \"8.0 9.0+PTX\".")
    endif()
    list(APPEND architectures ${CMAKE_MATCH_1}${CMAKE_MATCH_2}-real)
    if(CMAKE_MATCH_3)
      list(APPEND architectures ${CMAKE_MATCH_1}${CMAKE_MATCH_2}-virtual)
    endif()
  endforeach()
  list(REMOVE_DUPLICATES architectures)
  set(${result} ${architectures} PARENT_SCOPE)
endfunction()
