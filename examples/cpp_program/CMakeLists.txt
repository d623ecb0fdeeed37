cmake_minimum_required(VERSION 3.24)
project(program LANGUAGES CXX)

find_package(opbridge REQUIRED COMPONENTS graphs)
opbridge_add_module(softplus ../softplus/softplus.cpp)
add_executable(program main.cpp)
target_link_libraries(program PRIVATE opbridge::graphs)
# An AOTInductor package needs this library, and does not say where it is.
target_link_libraries(program PRIVATE -Wl,--no-as-needed ${OPBRIDGE_TORCH_DIR}/lib/libtorch.so)
