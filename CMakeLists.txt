cmake_minimum_required(VERSION 3.19...4.1)
set(CMAKE_OSX_DEPLOYMENT_TARGET 11.0 CACHE STRING "The oldest macOS to run on") # For aligned `new`.
project(jaxdict LANGUAGES CXX)

# In a folder of their own, the objects outlast the clearing of CMake's cache that each isolated build brings.
add_subdirectory(jaxdict/native/src)
