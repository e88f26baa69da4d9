/* Matmul with fp32 or bf16 weights that are packed once, for inference. Each result is one chain of fused multiply-adds
   along the depth, so no bit of it depends on the other rows or on the threads. */
#pragma once
#include "bf16.h"
#include "tasks.h"
#include "tiles.h"

/* A task multiplies this much of a, which stays in the L2 cache, by these columns. Then it goes on along the depth. */
#define PACKED_ROWS 60
#define PACKED_DEPTH 768
#define PACKED_COLUMNS 128

const i64 panel_columns = PANEL; /* for Python, which unpacks */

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

typedef struct {
  i64 depth, columns, a_stride, c_stride, accumulate;
  int is_first, is_last;  /* among the parts into which the depth is cut */
  i64 prefetch_stride;    /* how far the prefetching moves on for each depth */
  const float *panel, *bias;
} PackedPart;

/* Continue the sums of `rows` rows, which wait in `partial_sums` between the parts. `rows` and `is_bf16` are
   constants. */
INLINE void packed_tile(int rows, int is_bf16, const float *a, vec *partial_sums, float *c, const float *prefetch,
                        const PackedPart *part) {
  vec sums[TILE_ROWS][TILE_VECTORS];
  UNROLLED for (int i = 0; i < rows; i++) {
    UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
      sums[i][j] = part->is_first ? full(0) : partial_sums[i * TILE_VECTORS + j];
      if (part->is_last && j * LANES % 16 == 0) __builtin_prefetch(c + i * part->c_stride + j * LANES, 1, 2);
    }
  }
  const vec *panel = (const vec *)part->panel;
  i64 a_stride = part->a_stride, prefetch_stride = part->prefetch_stride;
#pragma GCC unroll 2
  for (const float *end = a + part->depth; a < end; a++, panel += TILE_VECTORS, prefetch += prefetch_stride) {
    __builtin_prefetch(prefetch, 0, 2);
    UNROLLED for (int i = 0; i < rows; i++) {
      vec factor = BROADCAST(a[i * a_stride]);
      UNROLLED for (int j = 0; j < TILE_VECTORS; j++)
        sums[i][j] = multiply_slots(sums[i][j], factor, panel[j], is_bf16);
    }
  }
  UNROLLED for (int i = 0; i < rows; i++) {
    UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
      i64 count = part->columns - j * LANES;
      vec sum = sums[i][j];
      if (!part->is_last) partial_sums[i * TILE_VECTORS + j] = sum;
      if (!part->is_last || count <= 0) continue;
      float *out = c + i * part->c_stride + j * LANES;
      if (part->bias) sum += load(part->bias + j * LANES, count);
      store(out, count, part->accumulate ? sum + load(out, count) : sum);
    }
  }
}

/* Multiply `rows` of a by one panel. Each tile prefetches its share of `next_panel`, so that memory is read evenly. */
static void packed_panel(i64 rows, const float *a, vec *partial_sums, float *c, const float *next_panel,
                         PackedPart part, int is_bf16) {
  part.prefetch_stride = min(16, ceil_div(PANEL, ceil_div(rows, TILE_ROWS)));
  for (i64 i = 0; i < rows; i += TILE_ROWS, next_panel += part.prefetch_stride * part.depth) {
    const float *tile_a = a + i * part.a_stride;
    vec *tile_sums = partial_sums + i * TILE_VECTORS;
    float *tile_c = c + i * part.c_stride;
#define PACKED_CASE(count)                                                            \
  case count:                                                                         \
    if (is_bf16) packed_tile(count, 1, tile_a, tile_sums, tile_c, next_panel, &part); \
    else packed_tile(count, 0, tile_a, tile_sums, tile_c, next_panel, &part);         \
    break;
    switch (min(rows - i, TILE_ROWS)) {
      PACKED_CASE(1) PACKED_CASE(2) PACKED_CASE(3) PACKED_CASE(4) PACKED_CASE(5) PACKED_CASE(6)
    }
  }
}

/* The body of the two kernels below. `depth` counts slots. */
static void multiply_packed(i64 threads, i64 rows, i64 count, i64 columns, i64 depth, const float *a,
                            const float *panels, const float *bias, float *c, i64 accumulate, int is_bf16) {
  /* A narrow matrix gets narrower tasks, so that the threads can share it evenly. */
  i64 task_columns = min(PACKED_COLUMNS, ceil_div(ceil_div(count * columns, 8 * threads), PANEL) * PANEL);
  i64 across = ceil_div(columns, task_columns), part_depth = ceil_div(depth, ceil_div(depth, PACKED_DEPTH));
  NEW_TASK_COUNTERS(counters);
#pragma omp parallel num_threads(threads) if (count * columns * depth > MIN_PARALLEL_SIZE)
  for (i64 task; (task = next_task(counters, threads, ceil_div(rows, PACKED_ROWS) * count * across)) >= 0;) {
    i64 row = task / across / count * PACKED_ROWS, n = task / across % count, first = task % across * task_columns;
    i64 end = min(first + task_columns, columns);
    const float *matrix = panels + n * packed_size(depth, columns);
    vec partial_sums[PACKED_COLUMNS / PANEL][PACKED_ROWS * TILE_VECTORS];
    for (i64 k = 0; k < depth; k += part_depth)
      for (i64 j = first; j < end; j += PANEL) {
        PackedPart part = {
            .depth = min(part_depth, depth - k),
            .columns = columns - j,
            .a_stride = count * depth,
            .c_stride = count * columns,
            .accumulate = accumulate,
            .is_first = k == 0,
            .is_last = k + part_depth >= depth,
            .panel = matrix + j * depth + k * PANEL,
            .bias = bias ? bias + n * columns + j : NULL,
        };
        i64 next_row = part.is_last ? end * depth : first * depth + (k + part_depth) * PANEL;
        const float *next_panel = j + PANEL < end ? part.panel + PANEL * depth : matrix + next_row;
        packed_panel(min(PACKED_ROWS, rows - row), a + (row * count + n) * depth + k, partial_sums[(j - first) / PANEL],
                     c + (row * count + n) * columns + j, next_panel, part, is_bf16);
      }
  }
}

/* Multiply a [rows, count, depth] by `count` packed matrices into c [rows, count, columns], adding if `accumulate`.
   `bias` [count, columns] is added unless null. */
int packed_matmul(i64 threads, i64 rows, i64 count, i64 columns, i64 depth, const float *a, const float *panels,
                  const float *bias, float *c, i64 accumulate) {
  multiply_packed(threads, rows, count, columns, depth, a, panels, bias, c, accumulate, 0);
  return OK;
}

/* The same for one matrix in bf16, whose panels hold two depths in a slot. It rounds a copy of a [rows, depth]. */
int packed_bf16_matmul(i64 threads, i64 rows, i64 columns, i64 depth, const float *a, const float *panels,
                       const float *bias, float *c, i64 accumulate) {
  if (!rows) return OK;
  i64 slots = ceil_div(depth, 2);
  float *rounded = scratch(rows * slots);
  if (!rounded) return NO_MEMORY;
#pragma omp parallel for num_threads(threads) if (rows * depth > MIN_PARALLEL_SIZE)
  for (i64 i = 0; i < rows; i++)
    for (i64 k = 0; k < slots; k += LANES)
      store(rounded + i * slots + k, slots - k, load_along(a + i * depth, k, depth, 1));
  multiply_packed(threads, rows, 1, columns, slots, rounded, panels, bias, c, accumulate, 1);
  return OK;
}
