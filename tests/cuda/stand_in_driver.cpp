/* A libcuda.so.1 for machines without a GPU, so that the real cuda-bindings can be called. Its functions
 * are declared by the real cuda.h. A "cubin" is the path of an emulated library, and device memory is the
 * host's. Work waits in a queue until something synchronises, and its clock says 10 ms for any kernel. */
#include <cuda.h>
#include <dlfcn.h>
#include <stdlib.h>

#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "emulator.h"

using Work = std::vector<std::function<void()>>;
struct CUfunc_st { const emulator::Launch *launch; char *shared; int arguments, limit; };
struct CUevent_st { float milliseconds; };
struct CUgraph_st { Work work; };
struct CUgraphExec_st { Work work; };

static std::mutex turn;
static thread_local int contexts;
static Work queue;
static CUgraph capture;
static float milliseconds;
extern "C" { CUstream last_stream; int synchronisations; }

#define IN_CONTEXT(...) { \
  if (!contexts) return CUDA_ERROR_INVALID_CONTEXT; \
  std::lock_guard<std::mutex> lock(turn); __VA_ARGS__; return CUDA_SUCCESS; }

static void finish() { for (auto &work : queue) work(); queue.clear(); }
static void enqueue(std::function<void()> work) { (capture ? capture->work : queue).push_back(work); }

/* STAND_IN_GPUS has a letter for each: H for a Hopper, A for an Ampere, M for a part of one, and V for a Volta. */
static std::vector<int> visible() {
  const char *kinds = getenv("STAND_IN_GPUS"), *chosen = getenv("CUDA_VISIBLE_DEVICES");
  std::vector<int> all;
  for (int i = 0; i < (int)strlen(kinds ? kinds : "H"); i++) all.push_back(i);
  if (!chosen) return all;
  if (!strncmp(chosen, "GPU-", 4) || !strncmp(chosen, "MIG-", 4)) return {chosen[5] - '0'};
  std::vector<int> some;
  for (; *chosen; chosen++) if (*chosen != ',') some.push_back(*chosen - '0');
  return some;
}
static char kind_of(CUdevice device) { return getenv("STAND_IN_GPUS") ? getenv("STAND_IN_GPUS")[device] : 'H'; }

CUresult cuInit(unsigned) { return visible().empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return *version = getenv("STAND_IN_OLD") ? 12040 : CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { return *count = visible().size(), CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = visible().at(ordinal), CUDA_SUCCESS; }
CUresult cuDeviceGetName(char *name, int, CUdevice device) {
  const char *ampere = kind_of(device) == 'M' ? "Stand-in Ampere MIG 1g.5gb" : "Stand-in Ampere";
  return strcpy(name, kind_of(device) == 'H' ? "Stand-in Hopper" : ampere), CUDA_SUCCESS;
}
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) { return *uuid = {{(char)device, 0, -1}}, CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  const std::map<int, int> values = {
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, kind_of(device) == 'H' ? 9 : kind_of(device) == 'V' ? 7 : 8},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0},
      {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 1 << 20},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 4},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 99 << 10},
      {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 2048}};
  return *value = values.at(attribute), CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice) { return *context = (CUcontext)&turn, CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return contexts += context == (CUcontext)&turn, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext *) IN_CONTEXT(contexts--)
CUresult cuCtxSynchronize() IN_CONTEXT(synchronisations++; if (capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED; finish())

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) IN_CONTEXT(
  if (!size || posix_memalign((void **)address, 256, size)) return CUDA_ERROR_INVALID_VALUE)
CUresult cuMemFree(CUdeviceptr address) IN_CONTEXT(free((void *)address))
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) IN_CONTEXT(finish(); memcpy((void *)to, from, size))
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) IN_CONTEXT(finish(); memcpy(to, (void *)from, size))
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t size, CUstream) IN_CONTEXT(
  enqueue([=] { memset((void *)to, byte, size); }))
CUresult cuMemsetD8(CUdeviceptr to, unsigned char byte, size_t size) { return cuMemsetD8Async(to, byte, size, 0); }

CUresult cuModuleLoadData(CUmodule *module, const void *image) IN_CONTEXT(
  if (!(*module = (CUmodule)dlopen((const char *)image, RTLD_NOW))) return CUDA_ERROR_INVALID_IMAGE)
CUresult cuModuleUnload(CUmodule module) IN_CONTEXT(dlclose(module))
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) IN_CONTEXT(
  auto launch = (const emulator::Launch *)dlsym(module, (std::string("launch_") + name).c_str());
  if (!launch) return CUDA_ERROR_NOT_FOUND;
  *function = new CUfunc_st{launch, (char *)dlsym(module, "shared"), *(int *)dlsym(module, "arguments"), 48 << 10})
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) IN_CONTEXT(
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  function->limit = value)
CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream,
                        void **parameters, void **extra) IN_CONTEXT(
  if (grid_y * grid_z * block_y * block_z != 1 || extra || (int)shared_bytes > function->limit)
    return CUDA_ERROR_INVALID_VALUE;
  std::vector<emulator::Pointer> pointers;
  for (int i = 0; i < function->arguments; i++) pointers.push_back({*(void **)parameters[i]});
  last_stream = stream;
  enqueue([=] {
    emulator::run({function->launch->kernel, blocks, threads, shared_bytes}, pointers.data(), function->shared, false);
    milliseconds += 10;
  }))

CUresult cuStreamCreate(CUstream *stream, unsigned) IN_CONTEXT(*stream = (CUstream) new char)
CUresult cuStreamSynchronize(CUstream) IN_CONTEXT(finish())
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) IN_CONTEXT(
  if (!stream) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED; capture = new CUgraph_st)
CUresult cuStreamEndCapture(CUstream, CUgraph *graph) IN_CONTEXT(*graph = capture, capture = nullptr)
CUresult cuGraphInstantiate(CUgraphExec *made, CUgraph graph, unsigned long long) IN_CONTEXT(
  *made = new CUgraphExec_st{graph->work})
CUresult cuGraphLaunch(CUgraphExec graph, CUstream) IN_CONTEXT(for (auto &work : graph->work) enqueue(work))
CUresult cuGraphDestroy(CUgraph graph) IN_CONTEXT(delete graph)
CUresult cuGraphExecDestroy(CUgraphExec graph) IN_CONTEXT(delete graph)
CUresult cuEventCreate(CUevent *event, unsigned) IN_CONTEXT(*event = new CUevent_st)
CUresult cuEventRecord(CUevent event, CUstream) IN_CONTEXT(
  event->milliseconds = -1; enqueue([=] { event->milliseconds = milliseconds; }))
CUresult cuEventSynchronize(CUevent) IN_CONTEXT(finish())
CUresult cuEventElapsedTime(float *elapsed, CUevent start, CUevent stop) IN_CONTEXT(
  if (stop->milliseconds < 0) return CUDA_ERROR_NOT_READY;
  *elapsed = stop->milliseconds - start->milliseconds)

#define ENTRY(name) {#name, (void *)name}
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t, CUdriverProcAddressQueryResult *) {
  static const std::map<std::string, void *> functions = {
      ENTRY(cuInit), ENTRY(cuDriverGetVersion), ENTRY(cuDeviceGetCount), ENTRY(cuDeviceGet), ENTRY(cuDeviceGetName),
      ENTRY(cuDeviceGetUuid), ENTRY(cuDeviceGetAttribute), ENTRY(cuDevicePrimaryCtxRetain), ENTRY(cuCtxPushCurrent),
      ENTRY(cuCtxPopCurrent), ENTRY(cuCtxSynchronize), ENTRY(cuMemAlloc), ENTRY(cuMemFree), ENTRY(cuMemcpyHtoD),
      ENTRY(cuMemcpyDtoH), ENTRY(cuMemsetD8Async), ENTRY(cuMemsetD8), ENTRY(cuModuleLoadData), ENTRY(cuModuleUnload),
      ENTRY(cuModuleGetFunction), ENTRY(cuFuncSetAttribute), ENTRY(cuLaunchKernel), ENTRY(cuStreamCreate),
      ENTRY(cuStreamSynchronize), ENTRY(cuStreamBeginCapture), ENTRY(cuStreamEndCapture), ENTRY(cuGraphLaunch),
      {"cuGraphInstantiateWithFlags", (void *)cuGraphInstantiate}, ENTRY(cuGraphDestroy), ENTRY(cuGraphExecDestroy),
      ENTRY(cuEventCreate), ENTRY(cuEventRecord), ENTRY(cuEventSynchronize), ENTRY(cuEventElapsedTime)};
  const auto found = functions.find(name);
  *function = found == functions.end() ? nullptr : found->second;
  return CUDA_SUCCESS;
}
