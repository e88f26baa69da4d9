/* Matmul with int8 weights. Activations are rounded to 7 bits, because without VNNI two products are added in 16 bits,
   which 8 would overflow. Each group of 128 in a row has a range of its own, so an outlier coarsens only its group.
   A group's sums are exact integers, and no result depends on the other rows or on the threads. */
#pragma once
#include "tasks.h"
#include "tiles.h"

#define COLUMN_GROUP 16 /* The weights are [columns / COLUMN_GROUP][depth / 4][COLUMN_GROUP][4]. */
#define DEPTH_GROUP 128
#define INT8_BLOCK_ROWS 48  /* The activations of this many rows stay in the cache. */
#define INT8_TASK_COLUMNS 64 /* The weights are padded to a multiple of this. */

typedef uint8_t bytes __attribute__((vector_size(LANES), aligned(1)));
typedef int32_t quads __attribute__((vector_size(4 * LANES), aligned(1)));

/* `add_products` adds to each lane the four products of its unsigned bytes in a with its signed bytes in b. */
#if LANES == 16
#define INT8_TILE_ROWS 6
INLINE ivec round_to_integers(vec x) { return (ivec)_mm512_cvtps_epi32(x); }
INLINE bytes to_bytes(ivec x) { return (bytes)_mm512_cvtepi32_epi8((__m512i)x); }
INLINE ivec add_products(ivec sums, ivec a, ivec b) {
#ifdef __AVX512VNNI__
  return (ivec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#else
  return sums + (ivec)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)a, (__m512i)b), _mm512_set1_epi16(1));
#endif
}
#else
#define INT8_TILE_ROWS 4
INLINE ivec round_to_integers(vec x) { return (ivec)_mm256_cvtps_epi32(x); }
INLINE bytes to_bytes(ivec x) {
  __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
  return (bytes)_mm_cvtsi128_si64(_mm_packus_epi16(shorts, shorts));
}
INLINE ivec add_products(ivec sums, ivec a, ivec b) {
#ifdef __AVXVNNI__
  return (ivec)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
#else
  return sums + (ivec)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)a, (__m256i)b), _mm256_set1_epi16(1));
#endif
}
#endif

/* DEPTH_GROUP activations, each of which is (level - zero) * step. The step is NaN if any of them is not finite. */
typedef struct {
  uint8_t levels[DEPTH_GROUP];
  float zero, step;
} RoundedGroup;

INLINE void round_group(i64 size, const float *x, RoundedGroup *out) {
  vec highest = full(1e-30f), negated_lowest = {0}, zero_if_finite = {0};
  for (i64 k = 0; k < size; k += LANES) {
    vec part = load(x + k, size - k);
    highest = maximum(highest, part);
    negated_lowest = maximum(negated_lowest, -part);
    zero_if_finite += part - part;
  }
  float below_zero = reduce_max(negated_lowest);
  float range = reduce_max(highest) + below_zero;
  float scale = 126 / range; /* Both ends may round outwards, which makes 127. */
  ivec zero = round_to_integers(full(below_zero * scale));
  for (i64 k = 0; k < size; k += LANES)
    *(bytes *)(out->levels + k) = to_bytes((ivec)((uvec)round_to_integers(load(x + k, size - k) * scale) + (uvec)zero));
  out->zero = zero[0];
  out->step = range * (1.f / 126) + reduce_sum(zero_if_finite);
}

typedef struct {
  i64 columns, quads, groups, accumulate;
  const int8_t *weights;
  const float *group_sums, *scales, *bias;
} Int8Product;

/* Compute `rows` of c in the PANEL columns from `first` on. `a` is [groups][INT8_TILE_ROWS]. `rows` is a constant. */
INLINE void int8_tile(int rows, i64 first, const RoundedGroup *a, float *c, const Int8Product *product) {
  i64 quad_count = product->quads;
  const int8_t *weights = product->weights + first * 4 * quad_count;
  vec totals[INT8_TILE_ROWS][TILE_VECTORS] = {0};
  for (i64 group = 0; group < product->groups; group++, a += INT8_TILE_ROWS) {
    ivec sums[INT8_TILE_ROWS][TILE_VECTORS] = {0};
    i64 depth = min(DEPTH_GROUP, 4 * quad_count - group * DEPTH_GROUP);
#pragma GCC unroll 2
    for (i64 k = 0; k < depth; k += 4, weights += 4 * COLUMN_GROUP) {
      ivec parts[TILE_VECTORS];
      UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
        i64 column = j * LANES, in_group = column % COLUMN_GROUP;
        const int8_t *address = weights + ((column - in_group) * quad_count + in_group) * 4;
        if (!in_group) __builtin_prefetch(address + 4 * PANEL * quad_count, 0, 2);
        parts[j] = *(const quads *)address;
      }
      UNROLLED for (int i = 0; i < rows; i++) {
        ivec levels = *(const int32_t *)(a[i].levels + k) + (ivec){0};
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
          sums[i][j] = add_products(sums[i][j], levels, parts[j]);
          __asm__("" : "+v"(sums[i][j])); /* Without this, gcc copies the sums in every iteration. */
        }
      }
    }
    __asm__("" : "+m"(totals)); /* The registers are for the sums. */
    UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
      i64 column = first + j * LANES;
      i64 offset = (column / COLUMN_GROUP * product->groups + group) * COLUMN_GROUP + column % COLUMN_GROUP;
      vec weight_sums = *(const vec *)(product->group_sums + offset);
      UNROLLED for (int i = 0; i < rows; i++) {
        vec centered = __builtin_convertvector(sums[i][j], vec) - a[i].zero * weight_sums; /* exact: all below 2^24 */
        totals[i][j] = FMA(centered, BROADCAST(a[i].step), totals[i][j]);
      }
    }
    __asm__("" : "+m"(totals));
  }
  UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
    i64 column = first + j * LANES, count = product->columns - column;
    if (count <= 0) break;
    vec scales = load(product->scales + column, count);
    vec bias = product->bias ? load(product->bias + column, count) : full(0);
    UNROLLED for (int i = 0; i < rows; i++) {
      float *out = c + i * product->columns + column;
      store(out, count, FMA(totals[i][j], scales, product->accumulate ? bias + load(out, count) : bias));
    }
  }
}

/* Compute `rows` of c in the INT8_TASK_COLUMNS columns from `first` on. */
static void int8_block(i64 rows, i64 first, const RoundedGroup *a, float *c, const Int8Product *product) {
  for (i64 j = first; j < min(first + INT8_TASK_COLUMNS, product->columns); j += PANEL)
    for (i64 i = 0; i < rows; i += INT8_TILE_ROWS) {
      for (i64 row = i; row < min(i + INT8_TILE_ROWS, rows); row++)
        for (i64 column = j; column < j + PANEL; column += 16)
          __builtin_prefetch(c + row * product->columns + column, 1, 2);
#define INT8_CASE(count)                                                                                     \
  case count:                                                                                                \
    if (count <= INT8_TILE_ROWS) int8_tile(count, j, a + i * product->groups, c + i * product->columns, product); \
    break;
      switch (min(rows - i, INT8_TILE_ROWS)) {
        INT8_CASE(1) INT8_CASE(2) INT8_CASE(3) INT8_CASE(4) INT8_CASE(5) INT8_CASE(6)
      }
    }
}

/* Write a [rows, depth] @ weights + bias to c [rows, columns], or add it if `accumulate`. `group_sums` has the sums of
   each DEPTH_GROUP weights of a column, as [columns / COLUMN_GROUP][depth / DEPTH_GROUP][COLUMN_GROUP]. */
int int8_matmul(i64 threads, i64 rows, i64 columns, i64 depth, const float *a, const int8_t *weights,
                const float *group_sums, const float *scales, const float *bias, float *c, i64 accumulate) {
  i64 groups = ceil_div(depth, DEPTH_GROUP), across = ceil_div(columns, INT8_TASK_COLUMNS);
  Int8Product product = {columns, ceil_div(depth, 4), groups, accumulate, weights, group_sums, scales, bias};
  int status = OK;
  NEW_TASK_COUNTERS(counters);
#pragma omp parallel num_threads(threads) reduction(| : status) if (rows * columns * depth > 16 * MIN_PARALLEL_SIZE)
  {
    RoundedGroup *rounded = (RoundedGroup *)scratch(INT8_BLOCK_ROWS * groups * sizeof(RoundedGroup) / sizeof(float));
    i64 rounded_row = -1;
    status = rounded ? OK : NO_MEMORY;
    for (i64 task; rounded && (task = next_task(counters, threads, ceil_div(rows, INT8_BLOCK_ROWS) * across)) >= 0;) {
      i64 row = task / across * INT8_BLOCK_ROWS, block_rows = min(INT8_BLOCK_ROWS, rows - row);
      for (i64 i = 0; row != rounded_row && i < block_rows; i++)
        for (i64 group = 0; group < groups; group++) {
          const float *x = a + (row + i) * depth + group * DEPTH_GROUP;
          RoundedGroup *out = rounded + (i - i % INT8_TILE_ROWS) * groups + group * INT8_TILE_ROWS + i % INT8_TILE_ROWS;
          if ((group + 1) * DEPTH_GROUP <= depth) round_group(DEPTH_GROUP, x, out); /* A constant size is faster. */
          else round_group(depth % DEPTH_GROUP, x, out);
        }
      rounded_row = row;
      int8_block(block_rows, task % across * INT8_TASK_COLUMNS, rounded, c + row * columns, &product);
    }
  }
  return status;
}
