/* Matmul with int8 weights. Each row of activations is rounded to int16 with a scale of its own, which keeps outliers
   from swamping the rest, and can't saturate. The sums are exact integers, so no result depends on the other rows. */
#include "tiles.h"

#define GROUP 16       /* The weights are [columns / GROUP][depth / 2][GROUP][2]. */
#define BLOCK_ROWS 48  /* The activations of this many rows stay in the L2 cache. */
#define MAX_PANEL 64   /* The weights are padded to a multiple of this. */

typedef int16_t shorts __attribute__((vector_size(2 * LANES), aligned(2)));

/* Load the weights of LANES columns at two depths, as int16. */
#if LANES == 16
INLINE ivec load_pairs(const int8_t *address) { return (ivec)_mm512_cvtepi8_epi16(_mm256_loadu_si256((void *)address)); }
INLINE ivec multiply_pairs(ivec a, ivec b) { return (ivec)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
INLINE ivec round_to_integers(vec x) { return (ivec)_mm512_cvtps_epi32(x); }
#else
INLINE ivec load_pairs(const int8_t *address) { return (ivec)_mm256_cvtepi8_epi16(_mm_loadu_si128((void *)address)); }
INLINE ivec multiply_pairs(ivec a, ivec b) { return (ivec)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
INLINE ivec round_to_integers(vec x) { return (ivec)_mm256_cvtps_epi32(x); }
#endif

/* Round x [depth] to at most `levels` on each side of zero, and return the scale. It is NaN if x is not finite. */
INLINE float quantize_row(i64 depth, const float *x, float levels, int16_t *out) {
  vec largest = full(1e-30f), zero_if_finite = {0};
  for (i64 k = 0; k < depth; k += LANES) {
    vec part = load(x + k, depth - k);
    largest = maximum(largest, maximum(part, -part));
    zero_if_finite += part - part;
  }
  float range = reduce_max(largest);
  for (i64 k = 0; k < depth; k += LANES)
    *(shorts *)(out + k) = __builtin_convertvector(round_to_integers(load(x + k, depth - k) * (levels / range)), shorts);
  return range / levels + reduce_sum(zero_if_finite);
}

typedef struct {
  i64 pairs, pitch, c_stride, accumulate; /* `pitch` is the distance between rows of activations. */
  const float *column_scales, *bias;
} Int8Product;

/* Compute `rows` by at most PANEL `columns` of c, from column `first` on. `rows` is a compile-time constant. */
INLINE void int8_tile(int rows, i64 first, i64 columns, const int16_t *a, const float *row_scales,
                      const int8_t *weights, float *c, const Int8Product *product) {
  i64 pairs = product->pairs, pitch = product->pitch;
  ivec sums[TILE_ROWS][TILE_VECTORS] = {0};
  for (i64 k = 0; k < pairs; k++, a += 2, weights += 2 * GROUP) {
    ivec parts[TILE_VECTORS];
    UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
      const int8_t *address = weights + (j * LANES / GROUP * pairs * GROUP + j * LANES % GROUP) * 2;
      if (j * LANES % GROUP == 0) __builtin_prefetch(address + 2048, 0, 3);
      parts[j] = load_pairs(address);
    }
    UNROLLED for (int i = 0; i < rows; i++) {
      ivec pair = *(const int32_t *)(a + i * pitch) + (ivec){0};
      UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
        sums[i][j] += multiply_pairs(pair, parts[j]);
        __asm__("" : "+v"(sums[i][j])); /* Without this, gcc copies the sums in every iteration. */
      }
    }
  }
  UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
    i64 count = columns - j * LANES, column = first + j * LANES;
    if (count <= 0) break;
    vec scales = load(product->column_scales + column, count);
    vec bias = product->bias ? load(product->bias + column, count) : full(0);
    UNROLLED for (int i = 0; i < rows; i++) {
      float *out = c + i * product->c_stride + column;
      vec addend = product->accumulate ? bias + load(out, count) : bias;
      store(out, count, FMA(__builtin_convertvector(sums[i][j], vec), scales * row_scales[i], addend));
    }
  }
}

/* Compute `rows` by `columns` of c, from column `first` on. */
static void int8_block(i64 rows, i64 first, i64 columns, const int16_t *a, const float *row_scales,
                       const int8_t *weights, float *c, const Int8Product *product) {
  for (i64 j = 0; j < columns; j += PANEL)
    for (i64 i = 0; i < rows; i += TILE_ROWS) {
#define INT8_CASE(count)                                                                                       \
  case count:                                                                                                  \
    int8_tile(count, first + j, columns - j, a + i * product->pitch, row_scales + i,                           \
              weights + (first + j) * 2 * product->pairs, c + i * product->c_stride, product);                 \
    break;
      switch (min(rows - i, TILE_ROWS)) {
        INT8_CASE(1) INT8_CASE(2) INT8_CASE(3) INT8_CASE(4) INT8_CASE(5) INT8_CASE(6)
      }
    }
}

/* Write a [rows, depth] @ weights + bias to c [rows, columns], or add it if `accumulate`. */
int int8_matmul(i64 threads, i64 rows, i64 columns, i64 depth, const float *a, const int8_t *weights,
                const float *scales, const float *bias, float *c, i64 accumulate) {
  i64 pitch = (ceil_div(depth, 32) | 1) * 32; /* An odd number of cache lines spreads the rows over the cache's sets. */
  /* Each thread of a large product takes whole blocks of rows. Those of a small one share each block's columns. */
  int has_own_rows = rows >= 4 * threads * BLOCK_ROWS;
  Int8Product product = {ceil_div(depth, 2), pitch, columns, accumulate, scales, bias};
  float levels = min(32767, INT32_MAX / 127 / depth - 1); /* No sum can then overflow. */
  int status = OK;
#pragma omp parallel num_threads(threads) reduction(| : status) if (rows * columns * depth > 16 * MIN_PARALLEL_SIZE)
  {
    float *row_scales = scratch(64 + BLOCK_ROWS * pitch / 2);
    int16_t *rounded = row_scales ? (int16_t *)(row_scales + 64) : NULL;
    i64 parts = has_own_rows ? 1 : threads;
    i64 part_columns = ceil_div(ceil_div(columns, parts), MAX_PANEL) * MAX_PANEL;
#pragma omp for collapse(2) schedule(dynamic)
    for (i64 i = 0; i < rows; i += BLOCK_ROWS)
      for (i64 first = 0; first < columns; first += part_columns) {
        if (!rounded) {
          status = NO_MEMORY;
          continue;
        }
        i64 block_rows = min(BLOCK_ROWS, rows - i);
        for (i64 row = 0; row < block_rows; row++)
          row_scales[row] = quantize_row(depth, a + (i + row) * depth, levels, rounded + row * pitch);
        int8_block(block_rows, first, min(part_columns, columns - first), rounded, row_scales, weights, c + i * columns,
                   &product);
      }
  }
  return status;
}
