// Stands for CUDA's runtime and driver on an H200, and runs no kernel. Memory is the host's.
#include <dlfcn.h>
#include <driver_types.h>
#include <elf.h>
#include <sys/mman.h>

#include <cstdint>
#include <cstring>
#include <fstream>
#include <iterator>
#include <map>
#include <string>

#define SUCCEEDS(name) int name() { return 0; }
#define GIVES(name, value) int name(int* answer) { return *answer = value, 0; }
#define MAKES(name) int name(void** handle) { return *handle = new char, 0; }

namespace {
constexpr int PROCESSORS = 132, SHARED_MEMORY = 232448, REGISTERS = 65536;
constexpr size_t MEMORY = 140ul << 30;

struct Kernel {
  std::string name;
  std::map<int, size_t> parameters;  // their sizes
};

std::string launches;

int note(Kernel* kernel, const unsigned* grid, void** parameters) {
  launches += kernel->name;
  for (int axis = 0; axis < 3; axis++) launches += " " + std::to_string(grid[axis]);
  for (auto [place, size] : kernel->parameters) {
    uint64_t value = 0;
    std::memcpy(&value, parameters[place], std::min<size_t>(size, 8));
    launches += " " + std::to_string(value);
  }
  return launches += "\n", 0;
}
}  // namespace

extern "C" {
// Triton's launches since the last call: a line with the name, the grid and the first 8 bytes of each parameter.
const char* take_launches() {
  static std::string taken;
  return (taken = std::move(launches)).c_str();
}

int cuLaunchKernelEx(unsigned* config, Kernel* kernel, void** parameters) { return note(kernel, config, parameters); }
int cuLaunchKernel(Kernel* kernel, unsigned x, unsigned y, unsigned z, int, int, int, int, void*, void** parameters) {
  unsigned grid[] = {x, y, z};
  return note(kernel, grid, parameters);
}
int cuTensorMapEncodeTiled(uint64_t* map, int, int, uint64_t address) { return *map = address, 0; }
int cuPointerGetAttribute(uint64_t* answer, int, uint64_t address) { return *answer = address, 0; }

int cuModuleLoadData(std::string** module, const char* image) {
  auto* head = reinterpret_cast<const Elf64_Ehdr*>(image);
  return *module = new std::string(image, head->e_shoff + head->e_shnum * head->e_shentsize), 0;
}
int cuModuleLoad(std::string** module, const char* path) {
  std::ifstream file(path, std::ios::binary);
  return *module = new std::string(std::istreambuf_iterator<char>(file), {}), 0;
}

// A kernel's section of attributes has one of the kind 0x17 for each parameter.
int cuModuleGetFunction(Kernel** kernel, std::string* module, const char* name) {
  *kernel = new Kernel{name};
  char* image = module->data();
  auto* head = reinterpret_cast<Elf64_Ehdr*>(image);
  auto* sections = reinterpret_cast<Elf64_Shdr*>(image + head->e_shoff);
  for (auto* section = sections; section < sections + head->e_shnum; section++) {
    if (image + sections[head->e_shstrndx].sh_offset + section->sh_name != ".nv.info." + (*kernel)->name) continue;
    auto* words = reinterpret_cast<uint16_t*>(image + section->sh_offset);
    for (auto* end = words + section->sh_size / 2; words < end; words += 2 + (words[0] % 256 == 4) * words[1] / 2) {
      if (words[0] == 0x1704) (*kernel)->parameters[words[4]] = words[7] >> 2;
    }
  }
  return 0;
}

int cuFuncGetAttribute(int* answer, int attribute) { return *answer = attribute == 0 ? 1024 : attribute == 4 ? 32 : 0, 0; }
int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* is_active) { return *flags = 0, *is_active = 1, 0; }
int cuCtxGetCurrent(void** context) { return *context = &launches, 0; }
int cuDeviceGetAttribute(int* answer, cudaDeviceAttr attribute) {
  static std::map<int, int> answers = {
      {cudaDevAttrMaxThreadsPerBlock, 1024},  {cudaDevAttrMaxSharedMemoryPerBlockOptin, SHARED_MEMORY},
      {cudaDevAttrMaxGridDimX, INT32_MAX},    {cudaDevAttrMaxSharedMemoryPerMultiprocessor, SHARED_MEMORY + 1024},
      {cudaDevAttrWarpSize, 32},              {cudaDevAttrMultiProcessorCount, PROCESSORS},
      {cudaDevAttrComputeCapabilityMajor, 9}, {cudaDevAttrMaxRegistersPerBlock, REGISTERS},
  };
  return *answer = answers[attribute], 0;
}
GIVES(cuDeviceGet, 0) GIVES(cuCtxGetDevice, 0) GIVES(cuDriverGetVersion, 13000)

int cudaDeviceGetAttribute(int* answer, cudaDeviceAttr attribute) { return cuDeviceGetAttribute(answer, attribute); }
int cudaGetDeviceProperties(cudaDeviceProp* chip) {
  *chip = {"Mock H200"};
  chip->major = 9, chip->multiProcessorCount = PROCESSORS, chip->totalGlobalMem = MEMORY, chip->warpSize = 32;
  chip->sharedMemPerBlockOptin = chip->sharedMemPerMultiprocessor = SHARED_MEMORY, chip->l2CacheSize = 1 << 20;
  chip->regsPerBlock = chip->regsPerMultiprocessor = REGISTERS, chip->maxThreadsPerMultiProcessor = 2048;
  chip->maxThreadsPerBlock = chip->maxThreadsDim[0] = 1024, chip->maxGridSize[0] = INT32_MAX;
  return 0;
}
int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, uint64_t, int* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  return status ? *status = !*function, 0 : 0;
}
int cudaMalloc(void** memory, size_t size) {
  *memory = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return *memory == MAP_FAILED ? cudaErrorMemoryAllocation : 0;
}
int cudaHostAlloc(void** memory, size_t size) { return cudaMalloc(memory, size); }
int cudaMemcpyAsync(void* to, void* from, size_t size) { return std::memmove(to, from, size), 0; }
int cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = MEMORY, 0; }
int cudaStreamIsCapturing(void*, int* status) { return *status = 0; }
int cudaStreamGetCaptureInfo(void*, int* status) { return *status = 0; }
int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = 0, *greatest = -5, 0; }
int cudaEventElapsedTime(float* milliseconds) { return *milliseconds = 0.01f, 0; }
GIVES(cudaGetDevice, 0) GIVES(cudaGetDeviceCount, 1) GIVES(cudaDriverGetVersion, 13000)
MAKES(cudaEventCreateWithFlags) MAKES(cudaStreamCreateWithPriority)
SUCCEEDS(cudaSetDevice) SUCCEEDS(cudaGetLastError) SUCCEEDS(cudaPeekAtLastError) SUCCEEDS(cudaFree)
SUCCEEDS(cudaDeviceSynchronize) SUCCEEDS(cudaStreamSynchronize) SUCCEEDS(cudaStreamWaitEvent) SUCCEEDS(cudaMemsetAsync)
SUCCEEDS(cudaEventRecord) SUCCEEDS(cudaEventRecordWithFlags) SUCCEEDS(cudaEventQuery) SUCCEEDS(cudaEventSynchronize)
SUCCEEDS(cudaEventDestroy) SUCCEEDS(cudaLaunchKernel) SUCCEEDS(cudaLaunchKernelExC) SUCCEEDS(__cudaLaunchKernel)
SUCCEEDS(__cudaPushCallConfiguration) SUCCEEDS(__cudaPopCallConfiguration) SUCCEEDS(__cudaGetKernel)
}
