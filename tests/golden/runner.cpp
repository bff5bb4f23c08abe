// Calls the function `run` of kernels' libraries for test_cpu_builds.py, on memory that the two share through a file.
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstdint>
#include <iostream>
#include <string>

// aarch64 passes integers and doubles in registers of their own, so this one signature serves every kernel.
using Run = bool (*)(int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, double, double);

// The arguments are the file's descriptor and size. It prints where the file lies, and then each call's result.
int main(int, char** arguments) {
  int64_t file = std::stoll(arguments[1]), size = std::stoll(arguments[2]);
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (memory == MAP_FAILED) return 1;
  std::cout << reinterpret_cast<int64_t>(memory) << std::endl;

  int64_t i[6];
  double d[2];
  std::string path;
  while (std::cin >> i[0] >> i[1] >> i[2] >> i[3] >> i[4] >> i[5] >> d[0] >> d[1]) {
    std::getline(std::cin >> std::ws, path);
    void* library = dlopen(path.c_str(), RTLD_NOW);
    if (!library) return std::cerr << dlerror() << std::endl, 1;
    auto run = reinterpret_cast<Run>(dlsym(library, "run"));
    std::cout << run(i[0], i[1], i[2], i[3], i[4], i[5], d[0], d[1]) << std::endl;
  }
}
