// As much of libcuda.so.1 as Triton's launcher calls. It loads no code and runs nothing.

#include <cuda.h>

#include <cstring>

extern "C" {

// stub_driver.py sets these.
int stub_shared_memory = 0;
void (*stub_on_launch)(CUfunction, const CUlaunchConfig*, void** parameters) = nullptr;

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void**) {
  if (stub_on_launch != nullptr) stub_on_launch(function, config, parameters);
  return CUDA_SUCCESS;
}

// A function's handle is its name.
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  *function = reinterpret_cast<CUfunction>(strdup(name));
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  *module = nullptr;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  const bool is_known = attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
  *value = is_known ? stub_shared_memory : 0;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

// Triton asks for a pointer's address on the device, which here is the host's.
CUresult cuPointerGetAttribute(void* address, CUpointer_attribute, CUdeviceptr pointer) {
  *static_cast<CUdeviceptr*>(address) = pointer;
  return CUDA_SUCCESS;
}

// A tensor descriptor is opaque. This one starts with its tensor's address.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType, cuuint32_t, void* address,
                                const cuuint64_t*, const cuuint64_t*, const cuuint32_t*,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  std::memcpy(map, &address, sizeof(address));
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  static char the_context;
  *context = reinterpret_cast<CUcontext>(&the_context);
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "the stub driver lacks this function";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice*, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

// Triton links to these, but a launch does not reach them.
CUresult cuCtxGetDevice(CUdevice*) { return CUDA_ERROR_STUB_LIBRARY; }
CUresult cuCtxGetLimit(size_t*, CUlimit) { return CUDA_ERROR_STUB_LIBRARY; }
CUresult cuCtxSetCurrent(CUcontext) { return CUDA_ERROR_STUB_LIBRARY; }
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_ERROR_STUB_LIBRARY; }
CUresult cuDevicePrimaryCtxRetain(CUcontext*, CUdevice) { return CUDA_ERROR_STUB_LIBRARY; }
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus*) { return CUDA_ERROR_STUB_LIBRARY; }
}
