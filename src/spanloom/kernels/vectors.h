/* SIMD vectors of the processor's full width, and the operations on them that all kernels share. */
#pragma once
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>

#if defined(__AVX512F__) && defined(__AVX512BW__)
#define LANES 16
#define FMA _mm512_fmadd_ps
#define BROADCAST _mm512_set1_ps
#define MAXIMUM _mm512_max_ps
#define TILE_VECTORS 4 /* Vectors in a row of a matmul tile. The tile's accumulators must fit in the registers. */
#define LANE_INDICES {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}
#elif defined(__AVX2__) && defined(__FMA__)
#define LANES 8
#define FMA _mm256_fmadd_ps
#define BROADCAST _mm256_set1_ps
#define MAXIMUM _mm256_max_ps
#define TILE_VECTORS 2
#define LANE_INDICES {0, 1, 2, 3, 4, 5, 6, 7}
#else
#error "The kernels need AVX2."
#endif

#define INLINE static inline __attribute__((always_inline))
#ifdef __SANITIZE_ADDRESS__
#define UNROLLED /* Unrolled loops take long to instrument. */
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define MIN_PARALLEL_SIZE 16384 /* Up to this many elements, one thread does the work. */

typedef int64_t i64;
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
enum { OK, NO_MEMORY, BAD_INDEX }; /* What a kernel returns. */
static const ivec LANE = LANE_INDICES;

INLINE i64 min(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
/* These three work like torch's full, where and maximum. */
INLINE vec full(float x) { return x - (vec){0}; }
INLINE vec where(ivec mask, vec a, vec b) { return (vec)((mask & (ivec)a) | (~mask & (ivec)b)); }
INLINE vec maximum(vec a, vec b) { return MAXIMUM(a, b); }
/* Return a mask that is true in the first `count` lanes. */
INLINE ivec first_lanes(i64 count) { return LANE < (int32_t)min(count, LANES); }

/* `load` and `store` touch at most `count` floats, so they are safe at the end of an array. Other lanes load as 0. */
#ifdef __SANITIZE_ADDRESS__ /* It can't see masked loads and stores. */
static vec load(const float *address, i64 count) {
  vec x = {0};
  __builtin_memcpy(&x, address, min(count, LANES) * sizeof(float));
  return x;
}
static void store(float *address, i64 count, vec x) {
  __builtin_memcpy(address, &x, min(count, LANES) * sizeof(float));
}
#elif LANES == 16
INLINE vec load(const float *address, i64 count) {
  return count >= LANES ? *(const vec *)address : (vec)_mm512_maskz_loadu_ps((1u << count) - 1, address);
}
INLINE void store(float *address, i64 count, vec x) {
  if (count >= LANES) *(vec *)address = x;
  else _mm512_mask_storeu_ps(address, (1u << count) - 1, x);
}
#else
INLINE vec load(const float *address, i64 count) {
  return count >= LANES ? *(const vec *)address : (vec)_mm256_maskload_ps(address, (__m256i)first_lanes(count));
}
INLINE void store(float *address, i64 count, vec x) {
  if (count >= LANES) *(vec *)address = x;
  else _mm256_maskstore_ps(address, (__m256i)first_lanes(count), x);
}
#endif

/* Return the 16 bits of each lane as a bf16, rounded to nearest even. */
INLINE uvec round_to_bf16(vec x) {
  uvec bits = (uvec)where(x == x, x, full(NAN));
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

/* Return the sum of the lanes. */
INLINE float reduce_sum(vec x) {
  UNROLLED for (int step = LANES / 2; step; step /= 2) x += __builtin_shuffle(x, LANE ^ step);
  return x[0];
}

/* Return the largest lane. */
INLINE float reduce_max(vec x) {
  UNROLLED for (int step = LANES / 2; step; step /= 2) x = maximum(x, __builtin_shuffle(x, LANE ^ step));
  return x[0];
}

/* Return e^x as 2^n * e^r, with |r| <= ln(2) / 2 and a Taylor series for e^r. NaN propagates. */
INLINE vec vec_exp(vec x) {
  x = where(x > 88, full(88), x);
  const float rounder = 12582912; /* Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits. */
  vec shifted = x * 1.44269504f + rounder;
  vec n = shifted - rounder;
  vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
  vec sum = full(1.f / 5040);
  static const float coefficients[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
  UNROLLED for (int i = 0; i < 7; i++) sum = sum * r + coefficients[i];
  /* Tiny results become 0, because arithmetic on subnormal numbers is slow. */
  return where(x < -70, full(0), sum * (vec)(((uvec)shifted + 127) << 23));
}

/* Return the dropout mask of the LANES elements that start at `index`: 0 if dropped, else 1 / (1 - rate). The rate is
   `threshold` / 65536. The hash is the same as in models/dropout.py. */
INLINE vec dropout_mask(i64 index, uint32_t seed, int32_t threshold) {
  uvec x = ((uvec)LANE + (uint32_t)index) ^ seed;
  x = (x ^ (x >> 16)) * 0x7FEB352D + seed;
  x = (x ^ (x >> 15)) * 0x846CA68B;
  return where((ivec)((x ^ (x >> 16)) & 0xFFFF) >= threshold, full(65536.f / (65536 - threshold)), full(0));
}

/* Replace `logits` [size] with exp(logits - their maximum), write that maximum to `max_out`, and return the new sum. */
INLINE float unnormalized_softmax(float *logits, i64 size, float *max_out) {
  vec maxima = full(-INFINITY);
  vec sum = {0}, compensation = {0};
  for (i64 j = 0; j < size; j += LANES)
    maxima = maximum(maxima, where(first_lanes(size - j), load(logits + j, size - j), maxima));
  float max_logit = *max_out = reduce_max(maxima);
  for (i64 j = 0; j < size; j += LANES) {
    vec x = where(first_lanes(size - j), vec_exp(load(logits + j, size - j) - max_logit), full(0));
    store(logits + j, size - j, x);
    vec term = x - compensation;
    vec new_sum = sum + term;
    /* Without Kahan summation, a whole vocabulary of small terms would be lost beside the largest one. */
    if (size > 1024) compensation = new_sum - sum - term;
    sum = new_sum;
  }
  return reduce_sum(sum);
}
