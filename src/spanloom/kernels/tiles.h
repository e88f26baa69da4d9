/* Single-threaded matmul, c = a @ b, computed in tiles of c that fit in the registers. The matrix b is first packed
   into panels of PANEL columns each, [columns / PANEL][depth][PANEL], padded with zeros. */
#pragma once
#include "vectors.h"

#define PANEL (TILE_VECTORS * LANES)
#define TILE_ROWS 6

typedef struct {
  const float *data;
  i64 row_stride, column_stride;
} Matrix;

/* The body of `matmul_tile`. `rows` and `vectors` are compile-time constants, so that the loops unroll. */
INLINE void unrolled_tile(int rows, int vectors, i64 columns, i64 depth, Matrix a, const float *b, i64 b_stride,
                          float *c, i64 c_stride, int accumulate, const float *prefetch) {
  vec sums[TILE_ROWS][TILE_VECTORS] = {0};
  UNROLLED for (int i = 0; i < rows; i++) {
    UNROLLED for (int j = 0; j < vectors; j++) __builtin_prefetch(c + i * c_stride + j * LANES, 1, 2);
  }
  for (i64 k = 0; k < depth; k++, a.data += a.column_stride, b += b_stride, prefetch += 16) {
    __builtin_prefetch(prefetch, 0, 2);
    UNROLLED for (int i = 0; i < rows; i++) {
      UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] += a.data[i * a.row_stride] * ((const vec *)b)[j];
    }
  }
  UNROLLED for (int i = 0; i < rows; i++) {
    UNROLLED for (int j = 0; j < vectors; j++) {
      float *out = c + i * c_stride + j * LANES;
      i64 count = j + 1 < vectors ? LANES : columns - j * LANES;
      store(out, count, accumulate ? sums[i][j] + load(out, count) : sums[i][j]);
    }
  }
}

/* Write a [rows, depth] @ b [depth, columns] to c, or add it if `accumulate`, for at most the first TILE_ROWS rows and
   PANEL columns. Meanwhile, `depth` cache lines are prefetched from the address `prefetch`. */
static void matmul_tile(i64 rows, i64 columns, i64 depth, Matrix a, const float *b, i64 b_stride, float *c,
                        i64 c_stride, int accumulate, const float *prefetch) {
#define CASE(r, v)                                                                                                 \
  case r * 8 + v:                                                                                                  \
    if (v <= TILE_VECTORS) unrolled_tile(r, v, columns, depth, a, b, b_stride, c, c_stride, accumulate, prefetch); \
    break;
#define CASES(r) CASE(r, 1) CASE(r, 2) CASE(r, 3) CASE(r, 4)
  switch (min(rows, TILE_ROWS) * 8 + ceil_div(min(columns, PANEL), LANES)) {
    CASES(1) CASES(2) CASES(3) CASES(4) CASES(5) CASES(6)
  }
}

/* Write a [rows, depth] @ `panels` to c [rows, columns], or add it if `accumulate`. Each panel has `panel_depth` rows,
   of which the first `depth` are used. */
static void matmul_panels(i64 rows, i64 columns, i64 depth, Matrix a, const float *panels, i64 panel_depth, float *c,
                          i64 c_stride, int accumulate) {
  for (i64 i = 0; i < rows; i += TILE_ROWS, a.data += TILE_ROWS * a.row_stride)
    for (i64 j = 0; j < columns; j += PANEL)
      matmul_tile(rows - i, columns - j, depth, a, panels + j * panel_depth, PANEL, c + i * c_stride + j, c_stride,
                  accumulate, panels + j * panel_depth);
}

/* Transpose x [LANES, LANES] in place. */
INLINE void transpose(vec x[LANES]) {
  const ivec interleave = LANE / 2 + LANE % 2 * LANES;
  UNROLLED for (int round = 1; round < LANES; round *= 2) {
    vec y[LANES];
    UNROLLED for (int i = 0; i < LANES; i++)
      y[i] = __builtin_shuffle(x[i / 2], x[i / 2 + LANES / 2], interleave + i % 2 * LANES / 2);
    UNROLLED for (int i = 0; i < LANES; i++) x[i] = y[i];
  }
}

/* Copy b [depth, columns] into `panels`. One of b's strides must be 1. */
static void pack_panels(i64 depth, i64 columns, Matrix b, float *panels) {
  if (b.column_stride == 1) {
    for (i64 k = 0; k < depth; k++)
      for (i64 j = 0; j < columns; j += LANES) {
        __builtin_prefetch(b.data + (k + 4) * b.row_stride + j);
        *(vec *)(panels + (j - j % PANEL) * depth + k * PANEL + j % PANEL) =
            load(b.data + k * b.row_stride + j, columns - j);
      }
    return;
  }
  for (i64 j = 0; j < columns; j += LANES)
    for (i64 k = 0; k < depth; k += LANES) {
      vec x[LANES];
      UNROLLED for (int i = 0; i < LANES; i++) {
        __builtin_prefetch(b.data + (j + i + LANES) * b.column_stride + k, 0, 2);
        x[i] = j + i < columns ? load(b.data + (j + i) * b.column_stride + k, depth - k) : full(0);
      }
      transpose(x);
      float *out = panels + (j - j % PANEL) * depth + k * PANEL + j % PANEL;
      UNROLLED for (int i = 0; i < LANES; i++) if (k + i < depth) *(vec *)(out + i * PANEL) = x[i];
    }
}

/* Return the number of floats in the panels of a [depth, columns] matrix. */
INLINE i64 packed_size(i64 depth, i64 columns) { return depth * ceil_div(columns, PANEL) * PANEL; }

/* Return a buffer of at least `size` floats, which the calling thread reuses from call to call, or null. */
static float *scratch(i64 size) {
  static __thread float *buffer;
  static __thread i64 capacity;
#ifdef __SANITIZE_ADDRESS__
  if (size < capacity) capacity = 0; /* A larger buffer would hide an overrun. */
#endif
  if (size > capacity) {
    free(buffer);
    buffer = aligned_alloc(64, ceil_div(size, 16) * 64);
    capacity = buffer ? size : 0;
  }
  return buffer;
}
