// What kernels ask of GCC and clang. The quantizer's share it.
#pragma once

// Kernels are written once, and inlined for each type and shape. Under sanitizers that would take minutes to compile,
// so -fno-inline turns it off.
#if defined(__NO_INLINE__)
#define INLINE static inline
#define UNROLLED
#define ROLLED
#else
#define INLINE static inline __attribute__((always_inline))
#define ROLLED _Pragma("GCC unroll 1")
#if defined(__clang__)  // given a count, it would unroll before it has inlined, and so before it knows the loop's
                        // length
#pragma clang diagnostic ignored "-Wpass-failed"
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#endif

// Only the functions between these two may use more than an architecture's base, so the library loads on any CPU.
#define PRAGMA(text) _Pragma(#text)
#if defined(EMULATED)  // the tests' portable intrinsics
#define BEGIN_TARGET(features)
#define END_TARGET
#elif defined(__clang__)
#define BEGIN_TARGET(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC target(features))
#define END_TARGET
#endif
