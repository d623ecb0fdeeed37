cmake_minimum_required(VERSION 3.24)
project(program LANGUAGES C CXX)

find_package(opbridge REQUIRED COMPONENTS graphs)
add_executable(program main.cpp ${MODEL_SOURCES})
target_link_libraries(program PRIVATE opbridge::tvm_system_library)
