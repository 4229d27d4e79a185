// Markers for code that both the host compiler and nvcc see.
#pragma once

#if defined(__CUDACC__)
#define SDPA_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define SDPA_HOST_DEVICE inline __attribute__((always_inline))
#endif
