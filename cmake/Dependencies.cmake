# Finds PyTorch, DLPack and nlohmann/json, first of all in the Python environment.

if(NOT Python_EXECUTABLE AND EXISTS ${PROJECT_SOURCE_DIR}/.venv/bin/python)
  set(Python_EXECUTABLE ${PROJECT_SOURCE_DIR}/.venv/bin/python)
endif()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

# The folder of an installed package, or nothing. Importing torch would take seconds.
function(opbridge_find_python_package name result)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

opbridge_find_python_package(torch OPBRIDGE_TORCH_DIR)
if(NOT OPBRIDGE_TORCH_DIR)
  message(FATAL_ERROR "${Python_EXECUTABLE} has no PyTorch. Install it, or run scripts/setup.")
endif()

# PyTorch carries the stand-alone DLPack header under another name.
set(OPBRIDGE_STAGED_INCLUDE ${PROJECT_BINARY_DIR}/include)
configure_file(${OPBRIDGE_TORCH_DIR}/include/ATen/dlpack.h
               ${OPBRIDGE_STAGED_INCLUDE}/dlpack/dlpack.h COPYONLY)

opbridge_find_python_package(nlohmann_json json_package)
find_path(OPBRIDGE_JSON_INCLUDE nlohmann/json.hpp HINTS ${json_package}/include NO_CACHE REQUIRED)
add_library(opbridge_json INTERFACE)
target_include_directories(opbridge_json SYSTEM INTERFACE ${OPBRIDGE_JSON_INCLUDE})

# Nothing that is installed needs the toolkit at run time, and only cuda_graph needs it to build.
find_program(nvcc_path nvcc HINTS ENV CUDA_HOME PATH_SUFFIXES bin NO_CACHE)
if(nvcc_path)
  file(REAL_PATH ${nvcc_path} nvcc_path)
endif()
find_path(OPBRIDGE_CUDA_INCLUDE crt/host_defines.h PATH_SUFFIXES include
          HINTS ENV CUDA_HOME ${nvcc_path}/../.. /usr/local/cuda ${OPBRIDGE_TORCH_DIR}/../nvidia/cu13)

if(NOT OPBRIDGE_CUDA STREQUAL "OFF" AND OPBRIDGE_BUILD_LIBRARY)
  find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME PATH_SUFFIXES bin)
  if(CMAKE_CUDA_COMPILER OR OPBRIDGE_CUDA STREQUAL "ON")
    enable_language(CUDA)
    set(OPBRIDGE_HAS_CUDA ON)
  endif()
endif()
