cmake_minimum_required(VERSION 3.24)
project(squared_relu LANGUAGES CXX)

find_package(opbridge REQUIRED)
opbridge_add_module(kernels CPU_LEVELS 3 4 SOURCES kernels.cpp)
install(TARGETS kernels DESTINATION squared_relu)
