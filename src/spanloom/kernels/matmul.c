/* Multi-threaded matmul. No bit of a result depends on the number of threads, or on the other rows of the batch. */
#include "tiles.h"

/* A block of b, [BLOCK_DEPTH, BLOCK_COLUMNS], stays in the L2 cache. */
#define BLOCK_DEPTH 512
#define BLOCK_COLUMNS (LANES * 16)
#define STRIP_ROWS 48 /* If a is transposed, this many of its rows are copied to a buffer at a time. */

/* Like `matmul_tile` on a packed panel, but always with fused multiply-adds. When it tunes for AMD Zen, gcc does not
   fuse in a loop with one accumulator, so a tile of one row and one vector would round differently from the rest. */
INLINE void fused_tile(i64 rows, i64 columns, i64 depth, Matrix a, const float *panel, float *c, i64 c_stride,
                       int accumulate, const float *prefetch) {
  if (rows > 1 || columns > LANES)
    return matmul_tile(rows, columns, depth, a, panel, PANEL, c, c_stride, accumulate, prefetch);
  vec sum = {0};
  for (i64 k = 0; k < depth; k++) sum = FMA(full(a.data[k * a.column_stride]), *(const vec *)(panel + k * PANEL), sum);
  store(c, columns, accumulate ? sum + load(c, columns) : sum);
}

/* Like `matmul_panels` on full panels, with `fused_tile`. Attention does without, to keep the bits of saved runs. */
static void fused_panels(i64 rows, i64 columns, i64 depth, Matrix a, const float *panels, float *c, i64 c_stride,
                         int accumulate) {
  for (i64 i = 0; i < rows; i += TILE_ROWS, a.data += TILE_ROWS * a.row_stride)
    for (i64 j = 0; j < columns; j += PANEL)
      fused_tile(rows - i, columns - j, depth, a, panels + j * depth, c + i * c_stride + j, c_stride, accumulate,
                 panels + j * depth);
}

/* One thread's part of `matmul`: c [rows, columns] from a [rows, depth] and at most BLOCK_COLUMNS columns of b. */
static int matmul_block(i64 rows, i64 columns, i64 depth, Matrix a, Matrix b, float *c, i64 c_stride, int accumulate) {
  float *panels = scratch(BLOCK_DEPTH * (BLOCK_COLUMNS + STRIP_ROWS));
  if (!panels) return NO_MEMORY;
  float *strip = panels + BLOCK_DEPTH * BLOCK_COLUMNS;
  for (i64 k = 0, step = ceil_div(depth, ceil_div(depth, BLOCK_DEPTH)); k < depth; k += step) {
    i64 block_depth = min(step, depth - k);
    pack_panels(block_depth, columns, (Matrix){b.data + k * b.row_stride, b.row_stride, b.column_stride}, panels);
    if (a.column_stride == 1) {
      fused_panels(rows, columns, block_depth, (Matrix){a.data + k, a.row_stride, 1}, panels, c, c_stride,
                   accumulate || k);
      continue;
    }
    for (i64 i = 0; i < rows; i += STRIP_ROWS) {
      i64 strip_rows = min(STRIP_ROWS, rows - i);
      for (i64 d = 0; d < block_depth; d++)
        for (i64 j = 0; j < strip_rows; j += LANES) {
          __builtin_prefetch(a.data + (k + d + 16) * a.column_stride + i + j);
          *(vec *)(strip + d * STRIP_ROWS + j) = load(a.data + (k + d) * a.column_stride + i + j, strip_rows - j);
        }
      fused_panels(strip_rows, columns, block_depth, (Matrix){strip, 1, STRIP_ROWS}, panels, c + i * c_stride, c_stride,
                   accumulate || k);
    }
  }
  return OK;
}

/* Write a [rows, depth] @ b [depth, columns] to c, or add it if `accumulate`. One stride each of a and b must be 1. */
int matmul(i64 threads, i64 rows, i64 columns, i64 depth, const float *a, i64 a_row_stride, i64 a_column_stride,
           const float *b, i64 b_row_stride, i64 b_column_stride, float *c, i64 accumulate) {
  /* Divide c into a grid of blocks, `across` by `down`, that the threads can share evenly. */
  i64 across = ceil_div(columns, BLOCK_COLUMNS), down = 1;
  while (across * down % threads && across * down < 8 * threads && rows > down * STRIP_ROWS) down++;
  i64 block_rows = ceil_div(ceil_div(rows, down), STRIP_ROWS) * STRIP_ROWS;
  i64 block_columns = ceil_div(ceil_div(columns, across), PANEL) * PANEL;
  int status = OK;
#pragma omp parallel for num_threads(threads) reduction(| : status) collapse(2) schedule(dynamic) \
    if (rows * columns * depth > 64 * MIN_PARALLEL_SIZE)
  for (i64 i = 0; i < rows; i += block_rows)
    for (i64 j = 0; j < columns; j += block_columns)
      status |= matmul_block(min(block_rows, rows - i), min(block_columns, columns - j), depth,
                             (Matrix){a + i * a_row_stride, a_row_stride, a_column_stride},
                             (Matrix){b + j * b_column_stride, b_row_stride, b_column_stride}, c + i * columns + j,
                             columns, accumulate);
  return status;
}

/* Pack each matrix of b [count, depth, columns] into `panels`, for `packed_matmul`. */
int pack_matrices(i64 threads, i64 count, i64 depth, i64 columns, const float *b, i64 matrix_stride, i64 row_stride,
                  i64 column_stride, float *panels) {
#pragma omp parallel for num_threads(threads) collapse(2)
  for (i64 n = 0; n < count; n++)
    for (i64 j = 0; j < columns; j += PANEL)
      pack_panels(depth, min(PANEL, columns - j),
                  (Matrix){b + n * matrix_stride + j * column_stride, row_stride, column_stride},
                  panels + n * packed_size(depth, columns) + j * depth);
  return OK;
}

/* Multiply a [rows, count, depth] by `count` packed matrices into c [rows, count, columns], adding if `accumulate`.
   This suits few rows: each panel is read from memory once, prefetched while the previous one is in use. */
int packed_matmul(i64 threads, i64 rows, i64 count, i64 columns, i64 depth, const float *a, const float *panels,
                  float *c, i64 accumulate) {
#pragma omp parallel for num_threads(threads) collapse(2) if (count * columns * depth > MIN_PARALLEL_SIZE)
  for (i64 n = 0; n < count; n++)
    for (i64 j = 0; j < columns; j += PANEL) {
      const float *panel = panels + n * packed_size(depth, columns) + j * depth;
      for (i64 i = 0; i < rows; i += TILE_ROWS)
        fused_tile(rows - i, columns - j, depth, (Matrix){a + (i * count + n) * depth, count * depth, 1}, panel,
                   c + (i * count + n) * columns + j, count * columns, accumulate,
                   panel + depth * (PANEL + min(i / TILE_ROWS, PANEL / 16 - 1) * 16));
    }
  return OK;
}
