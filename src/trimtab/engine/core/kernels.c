// Which sets of kernels this CPU runs.
#include "core.h"

#if defined(__x86_64__)
#include <cpuid.h>

// Older compilers' `__builtin_cpu_supports` does not know it.
static bool has_avx_vnni(void) {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 4 & 1;
}
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static bool has_dot_product(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(__ARM_FEATURE_DOTPROD)
static bool has_dot_product(void) { return true; }
#else
static bool has_dot_product(void) { return false; }
#endif

const Kernels *find_kernels(const char *name) {
#if defined(__x86_64__)
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // every such CPU has F16C as well
    bool bw = avx2 && __builtin_cpu_supports("avx512bw"), vnni = bw && __builtin_cpu_supports("avx512vnni");
    if (!strcmp(name, "avx512") && vnni && __builtin_cpu_supports("avx512vbmi")) return &AVX512;
    if (!strcmp(name, "avx512vnni") && vnni) return &AVX512VNNI;
    if (!strcmp(name, "avx512bw") && bw) return &AVX512BW;
    if (!strcmp(name, "avxvnni") && avx2 && has_avx_vnni()) return &AVXVNNI;
    if (!strcmp(name, "avx2") && avx2) return &AVX2;
#elif defined(__aarch64__)
    if (!strcmp(name, "dotprod") && has_dot_product()) return &DOTPROD;
    if (!strcmp(name, "neon")) return &NEON;
#endif
    return strcmp(name, "plain") ? NULL : &PLAIN;
}

bool is_early_zen(void) {
#if defined(__x86_64__)
    return __builtin_cpu_is("amd") && !__builtin_cpu_supports("avx512f");
#else
    return false;
#endif
}

uint64_t read_memory(const Kernels *kernels, const uint64_t *words, size_t count) {
    return kernels->read(words, count);
}
