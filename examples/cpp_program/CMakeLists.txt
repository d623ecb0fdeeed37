cmake_minimum_required(VERSION 3.24)
project(program LANGUAGES CXX)

find_package(opbridge REQUIRED COMPONENTS graphs)
opbridge_add_module(softplus ../softplus/softplus.cpp)
add_executable(program main.cpp)
target_link_libraries(program PRIVATE opbridge::graphs)
