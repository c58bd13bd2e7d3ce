# A toolchain file for Debian's cross compiler. ctest then runs the tests under qemu.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -L /usr/aarch64-linux-gnu)
# The emulator needs only CUDA's headers, and the host's will do.
set(REASONING_CORE_CUDA OFF CACHE STRING "")
find_path(CUDA_HEADERS cuda_runtime_api.h PATHS /usr/local/cuda/include NO_DEFAULT_PATH)
