// Vectors of LANES floats. The compiler's vector extensions serve any CPU, and intrinsics fill the gaps on x86.
#pragma once
#include <stdint.h>
#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef float Unaligned __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define FOUR_LANES(f, x, i) f(x, (i)), f(x, (i) + 1), f(x, (i) + 2), f(x, (i) + 3)
#if LANES == 4
#define EACH_LANE(f, x) FOUR_LANES(f, x, 0)
#elif LANES == 8
#define EACH_LANE(f, x) FOUR_LANES(f, x, 0), FOUR_LANES(f, x, 4)
#else
#define EACH_LANE(f, x) FOUR_LANES(f, x, 0), FOUR_LANES(f, x, 4), FOUR_LANES(f, x, 8), FOUR_LANES(f, x, 12)
#endif

INLINE Vector splat(float value) { return value - (Vector){0}; }
INLINE Vector load(const float *from) { return *(const Unaligned *)from; }
INLINE void store(float *to, Vector value) { *(Unaligned *)to = value; }
INLINE Vector choose(Bits mask, Vector yes, Vector no) { return (Vector)((mask & (Bits)yes) | (~mask & (Bits)no)); }

// AddressSanitizer cannot see masked loads and stores, so it is given the plain ones.
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
INLINE Vector load_few(const float *from, int64_t count) { return _mm512_maskz_loadu_ps((1U << count) - 1, from); }
INLINE void store_few(float *to, Vector value, int64_t count) { _mm512_mask_storeu_ps(to, (1U << count) - 1, value); }
#else
static Vector load_few(const float *from, int64_t count) {
  Vector value = {0};
  memcpy(&value, from, count * sizeof(float));
  return value;
}
static void store_few(float *to, Vector value, int64_t count) { memcpy(to, &value, count * sizeof(float)); }
#endif

// These touch only the first `count` floats, if that is less than a vector. Lanes that are not loaded are zero.
INLINE Vector load_up_to(const float *from, int64_t count) {
  return __builtin_expect(count >= LANES, 1) ? load(from) : load_few(from, count);
}

INLINE void store_up_to(float *to, Vector value, int64_t count) {
  if (__builtin_expect(count >= LANES, 1)) {
    store(to, value);
  } else {
    store_few(to, value, count);
  }
}

// NaN stays NaN: x86 returns its second operand when either is one.
INLINE Vector clamp(Vector x, float low, float high) {
#if defined(__AVX512F__)
  return _mm512_min_ps(splat(high), _mm512_max_ps(splat(low), x));
#elif defined(__AVX2__)
  return _mm256_min_ps(splat(high), _mm256_max_ps(splat(low), x));
#else
  return choose((Bits)(x > high), splat(high), choose((Bits)(x < low), splat(low), x));
#endif
}

#ifdef __clang__
#define SHUFFLE(a, b, f, x) __builtin_shufflevector(a, b, EACH_LANE(f, x))
#else
#define SHUFFLE(a, b, f, x) __builtin_shuffle(a, b, (Bits){EACH_LANE(f, x)})
#endif
#define LOWER(span, lane) ((lane) & (span) ? LANES + (lane) - (span) : (lane))
#define UPPER(span, lane) ((lane) & (span) ? LANES + (lane) : (lane) + (span))

// Swaps the corners of each square of side 2 * span.
#define SWAP_CORNERS(rows, span)                                                                                       \
  UNROLLED for (int i = 0; i < LANES; i++) if (!(i & (span))) {                                                        \
    Vector a = (rows)[i], b = (rows)[i | (span)];                                                                      \
    (rows)[i] = SHUFFLE(a, b, LOWER, span);                                                                            \
    (rows)[i | (span)] = SHUFFLE(a, b, UPPER, span);                                                                   \
  }

INLINE void transpose(Vector rows[LANES]){SWAP_CORNERS(rows, 1) SWAP_CORNERS(rows, 2)
#if LANES > 4
                                              SWAP_CORNERS(rows, 4)
#endif
#if LANES > 8
                                                  SWAP_CORNERS(rows, 8)
#endif
}

#define FOLD(rows, span)                                                                                               \
  UNROLLED for (int i = 0; i < (span); i++) {                                                                          \
    Vector a = (rows)[i], b = (rows)[i + (span)];                                                                      \
    (rows)[i] = SHUFFLE(a, b, LOWER, span) + SHUFFLE(a, b, UPPER, span);                                               \
  }

// Lane i of the result is the sum of rows[i]. The rows are overwritten.
INLINE Vector sum_each(Vector rows[LANES]) {
#if LANES > 8
  FOLD(rows, 8)
#endif
#if LANES > 4
  FOLD(rows, 4)
#endif
  FOLD(rows, 2)
  FOLD(rows, 1)
  return rows[0];
}
