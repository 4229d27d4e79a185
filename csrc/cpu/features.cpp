#include "cpu/features.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>

namespace sdpa::cpu {
namespace {

// __builtin_cpu_supports would do, but older compilers do not know half of these.
enum Register { kEax, kEbx, kEcx, kEdx };
enum SavedState : uint32_t { kNone = 0, kYmm = 0x6, kZmm = 0xE6, kTiles = 0x60000 };

struct Feature {
  std::string_view name;
  unsigned leaf, subleaf;
  Register answer;
  int bit;
  SavedState state;
};

constexpr Feature kOsxsave{"osxsave", 1, 0, kEcx, 27, kNone};
constexpr Feature kFeatures[] = {
    {"fma", 1, 0, kEcx, 12, kYmm},        {"f16c", 1, 0, kEcx, 29, kYmm},
    {"avx2", 7, 0, kEbx, 5, kYmm},        {"avx512f", 7, 0, kEbx, 16, kZmm},
    {"avx512dq", 7, 0, kEbx, 17, kZmm},   {"avx512bw", 7, 0, kEbx, 30, kZmm},
    {"avx512vl", 7, 0, kEbx, 31, kZmm},   {"avx512bf16", 7, 1, kEax, 5, kZmm},
    {"amx-bf16", 7, 0, kEdx, 22, kTiles}, {"amx-tile", 7, 0, kEdx, 24, kTiles},
};

bool cpu_reports(const Feature& feature) {
  unsigned answers[4];
  return __get_cpuid_count(feature.leaf, feature.subleaf, &answers[kEax], &answers[kEbx],
                           &answers[kEcx], &answers[kEdx]) &&
         answers[feature.answer] >> feature.bit & 1;
}

// Linux keeps the tile registers from a process until it asks.
bool request_tiles() {
#if defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

bool system_saves(SavedState state) {
  if (!cpu_reports(kOsxsave)) return false;
  uint32_t enabled;
  asm volatile("xgetbv" : "=a"(enabled) : "c"(0) : "edx");
  return (enabled & state) == state && (state != kTiles || request_tiles());
}

}  // namespace

bool has_feature(std::string_view name) {
  for (const Feature& feature : kFeatures) {
    if (feature.name == name) return cpu_reports(feature) && system_saves(feature.state);
  }
  return false;
}

}  // namespace sdpa::cpu
#else
bool sdpa::cpu::has_feature(std::string_view) { return false; }
#endif
