# From the root of the checkout:
#   pytile export examples/export/gemm.py -o build/gemm
#   cmake -S examples/export -B build/example && cmake --build build/example && build/example/run_gemm
cmake_minimum_required(VERSION 3.20)
project(run_gemm LANGUAGES CXX CUDA)

set(GEMM_DIR "${PROJECT_SOURCE_DIR}/../../build/gemm" CACHE PATH "The folder that `pytile export` wrote")
add_subdirectory("${GEMM_DIR}" gemm)

add_executable(run_gemm main.cpp)
target_compile_features(run_gemm PRIVATE cxx_std_17)
target_include_directories(run_gemm PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(run_gemm PRIVATE gemm)
