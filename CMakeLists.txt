cmake_minimum_required(VERSION 3.18...3.31)
project(rankmesh LANGUAGES NONE)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "rankmesh runs on Linux only")
endif()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR "rankmesh needs a C++20 compiler: install g++, or name one in CXX")
endif()
enable_language(CXX)

option(RANKMESH_WERROR "Treat warnings as errors" OFF)
option(RANKMESH_STRESS "Build the C++ stress test in place of the Python module" OFF)
set(RANKMESH_SANITIZE "" CACHE STRING "What to pass to -fsanitize, if anything")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

if(RANKMESH_SANITIZE)
  add_compile_options(-fsanitize=${RANKMESH_SANITIZE} -fno-sanitize-recover=all -g)
  add_link_options(-fsanitize=${RANKMESH_SANITIZE})
endif()

add_library(flags INTERFACE)
target_include_directories(flags INTERFACE native)
target_link_libraries(flags INTERFACE Threads::Threads)
# Contracting a * b + c would make a result depend on the CPU.
target_compile_options(flags INTERFACE -ffp-contract=off -Wall -Wextra -Wno-psabi
                       $<$<BOOL:${RANKMESH_WERROR}>:-Werror>)

function(add_kernels name)
  add_library(kernels_${name} OBJECT native/kernels/vector.cpp)
  target_link_libraries(kernels_${name} PRIVATE flags)
  target_compile_definitions(kernels_${name} PRIVATE RANKMESH_KERNELS=${name})
  target_compile_options(kernels_${name} PRIVATE ${ARGN})
  set(KERNELS ${KERNELS} $<TARGET_OBJECTS:kernels_${name}> PARENT_SCOPE)
endfunction()
add_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
endif()

file(GLOB ENGINE CONFIGURE_DEPENDS native/platform/*.cpp native/arrays/*.cpp native/job/*.cpp
     native/collectives/*.cpp native/collectives/algorithms/*.cpp
     native/messages/*.cpp native/network/*.cpp native/windows/*.cpp native/kernels/dispatch.cpp)

if(RANKMESH_STRESS)
  add_executable(stress tests/native/stress.cpp ${ENGINE} ${KERNELS})
  target_link_libraries(stress PRIVATE flags)
  target_link_options(stress PRIVATE -Wl,--wrap=mmap,--wrap=munmap)
  return()
endif()

find_package(Python 3.11 COMPONENTS Interpreter Development.Module NumPy)
if(NOT Python_FOUND)
  message(FATAL_ERROR "rankmesh needs Python's C headers: install python3-dev or python3-devel")
endif()
find_package(nanobind CONFIG REQUIRED)
file(GLOB BINDINGS CONFIGURE_DEPENDS native/python/*.cpp native/calls/*.cpp native/mpi/*.cpp
     native/xla/*.cpp)
nanobind_add_module(_native NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${BINDINGS} ${ENGINE} ${KERNELS})
target_link_libraries(_native PRIVATE flags Python::NumPy)
# One translation unit builds quickly, and lets the compiler inline along the whole short path.
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
# Its loops are over a few axes or ranks, and run best just as they are written.
target_compile_options(_native PRIVATE -fno-tree-vectorize -fno-plt
                       $<$<CXX_COMPILER_ID:GNU>:-fno-tree-loop-distribute-patterns>)
install(TARGETS _native LIBRARY DESTINATION rankmesh)
