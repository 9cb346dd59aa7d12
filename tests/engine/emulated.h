// Included before each of the core's files, so that the AVX-512 and VNNI kernels run on any CPU with AVX2, by SIMDe.
#define EMULATED
#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE
#include <cpuid.h>
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#define __builtin_cpu_supports(feature) 1
#define __get_cpuid_count(leaf, subleaf, a, b, c, d) (*(a) = *(b) = *(c) = *(d) = ~0u)

// SIMDe 0.7 lacks or misnames these.
typedef uint16_t U16x16 __attribute__((vector_size(32)));
typedef int8_t I8x16 __attribute__((vector_size(16)));
typedef int32_t I32x16 __attribute__((vector_size(64)));
#undef _mm256_dpbusd_avx_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm512_cvtepi8_epi32(bytes) __builtin_convertvector((I8x16)(bytes), I32x16)
#define _mm512_cvtepu16_epi32(words) __builtin_convertvector((U16x16)(words), I32x16)
#define _mm512_cvtph_ps(halves)                                                                           \
    simde_mm512_insertf32x8(simde_mm512_castps256_ps512(_mm256_cvtph_ps(_mm256_castsi256_si128(halves))), \
                            _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)), 1)
#define _mm512_cvtps_ph(floats, rounding)                                                                     \
    _mm256_set_m128i(_mm256_cvtps_ph((__m256)simde_mm512_extracti64x4_epi64((__m512i)(floats), 1), rounding), \
                     _mm256_cvtps_ph(simde_mm512_castps512_ps256(floats), rounding))
