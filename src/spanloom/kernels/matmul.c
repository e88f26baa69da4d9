/* Multi-threaded matmul of fp32 matrices. No bit of a result depends on the number of threads, or on the other rows.

   Both matrices are copied, a block at a time, into the order in which they are multiplied. With `is_bf16` the copy
   rounds them to bf16, so no tensor is ever cast. */
#include "amx.h"
#include "bf16.h"
#include "tasks.h"
#include "tiles.h"

#define BLOCK_SLOTS 512               /* along the depth */
#define BLOCK_COLUMNS (LANES * 16)    /* A block of b stays in the L2 cache. */
#define BLOCK_ROWS 1536               /* A block of a stays in the L3 cache. */
#define TASK_ROWS (HAS_AMX ? 96 : 48) /* a multiple of LANES and of every tile's rows */
#define PITCH (BLOCK_SLOTS + 16)      /* between the copied rows of a */

/* Load one slot of `count` neighbouring lines of `depth` floats, whose floats are `stride` apart. */
INLINE vec load_across(const float *lines, i64 stride, i64 slot, i64 depth, i64 count, int is_bf16) {
  i64 k = slot << is_bf16;
  if (k >= depth) return full(0);
  vec even = load(lines + k * stride, count);
  if (!is_bf16) return even;
  return bf16_pairs(even, k + 1 < depth ? load(lines + (k + 1) * stride, count) : full(0));
}

/* Copy a [rows, depth] to `out` [TASK_ROWS, PITCH]. The rows that are missing become zeros. */
INLINE void copy_rows(i64 rows, i64 depth, Matrix a, float *out, int is_bf16) {
  i64 slots = ceil_div(depth, 1 << is_bf16);
  if (a.column_stride == 1) {
    for (i64 i = 0; i < TASK_ROWS; i++)
      for (i64 k = 0; k < slots; k += LANES) {
        __builtin_prefetch(a.data + (i + 2) * a.row_stride + (k << is_bf16), 0, 2);
        *(vec *)(out + i * PITCH + k) = i < rows ? load_along(a.data + i * a.row_stride, k, depth, is_bf16) : full(0);
      }
    return;
  }
  for (i64 k = 0; k < slots; k += LANES)
    for (i64 i = 0; i < TASK_ROWS; i += LANES) {
      vec x[LANES];
      UNROLLED for (int n = 0; n < LANES; n++) {
        __builtin_prefetch(a.data + ((k + n + 2 * LANES) << is_bf16) * a.column_stride + i, 0, 2);
        x[n] = i < rows ? load_across(a.data + i, a.column_stride, k + n, depth, rows - i, is_bf16) : full(0);
      }
      transpose(x);
      UNROLLED for (int n = 0; n < LANES; n++) *(vec *)(out + (i + n) * PITCH + k) = x[n];
    }
}

/* Copy b [depth, columns] to `out` [columns / PANEL][BLOCK_SLOTS][PANEL]. The last panel is filled with zeros. */
INLINE void copy_columns(i64 depth, i64 columns, Matrix b, float *out, int is_bf16) {
  i64 slots = ceil_div(depth, 1 << is_bf16), padded_columns = ceil_div(columns, PANEL) * PANEL;
#define SLOT(k, j) (*(vec *)(out + ((j) - (j) % PANEL) * BLOCK_SLOTS + (k) * PANEL + (j) % PANEL))
  if (b.column_stride == 1) {
    for (i64 k = 0; k < ceil_div(slots, LANES) * LANES; k++)
      for (i64 j = 0; j < padded_columns; j += LANES) {
        __builtin_prefetch(b.data + ((k + 6) << is_bf16) * b.row_stride + j, 0, 2);
        SLOT(k, j) = j < columns ? load_across(b.data + j, b.row_stride, k, depth, columns - j, is_bf16) : full(0);
      }
    return;
  }
  for (i64 j = 0; j < padded_columns; j += LANES)
    for (i64 k = 0; k < slots; k += LANES) {
      vec x[LANES];
      UNROLLED for (int n = 0; n < LANES; n++) {
        __builtin_prefetch(b.data + (j + n + LANES) * b.column_stride + (k << is_bf16), 0, 2);
        x[n] = j + n < columns ? load_along(b.data + (j + n) * b.column_stride, k, depth, is_bf16) : full(0);
      }
      transpose(x);
      UNROLLED for (int n = 0; n < LANES; n++) SLOT(k + n, j) = x[n];
    }
}

/* Write to `sums` the product of TILE_ROWS copied rows and a panel, and bring `prefetch` [slots] to the L2 cache. The
   copies end in zeros up to a multiple of LANES slots, so this and `multiply_on_amx` may pass `slots`. */
INLINE void multiply_on_vectors(i64 slots, const float *a, const float *panel, vec sums[][TILE_VECTORS],
                                const float *prefetch, int is_bf16) {
  UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
    UNROLLED for (int j = 0; j < TILE_VECTORS; j++) sums[i][j] = (vec){0};
  }
  for (const float *end = a + slots; a < end; a += 4, panel += 4 * PANEL, prefetch += 4) {
    __builtin_prefetch(prefetch, 0, 2);
    UNROLLED for (int k = 0; k < 4; k++) {
      UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
        vec slot = BROADCAST(a[i * PITCH + k]);
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++)
          sums[i][j] = multiply_slots(sums[i][j], slot, ((const vec *)(panel + k * PANEL))[j], is_bf16);
      }
    }
  }
}

/* Write to `sums` the product of AMX_SIZE copied rows and a panel, in bf16. */
INLINE void multiply_on_amx(i64 slots, const float *a, const float *panel, vec sums[][TILE_VECTORS]) {
#if HAS_AMX
  for (i64 j = 0; j < PANEL; j += AMX_SIZE) {
    zero_tile_sums();
    for (i64 k = 0; k < slots; k += LANES)
      add_tile_products(a + k, PITCH * sizeof(float), panel + k * PANEL + j, PANEL * sizeof(float), sizeof(vec), 1);
    store_tile_sums(&sums[0][j / LANES], sizeof sums[0]);
  }
#endif
}

INLINE int copied_tile_rows(int is_bf16) { return HAS_AMX && is_bf16 ? AMX_SIZE : TILE_ROWS; }

/* Multiply a tile's copied rows by a panel, and write to c what lies within `rows` and `columns`. `addend`, whose rows
   are `addend_stride` apart, is added unless null. */
INLINE void copied_tile(i64 rows, i64 columns, i64 slots, const float *a, const float *panel, float *c, i64 c_stride,
                        const float *addend, i64 addend_stride, const float *prefetch, int is_bf16) {
  _Alignas(64) vec sums[AMX_SIZE][TILE_VECTORS];
  int tile_rows = copied_tile_rows(is_bf16);
  UNROLLED for (int i = 0; i < tile_rows; i++) {
    for (int j = 0; j < PANEL; j += 16) __builtin_prefetch(c + i * c_stride + j, 1, 2);
  }
  if (tile_rows == AMX_SIZE) multiply_on_amx(slots, a, panel, sums);
  else multiply_on_vectors(slots, a, panel, sums, prefetch, is_bf16);
  UNROLLED for (int i = 0; i < tile_rows; i++) {
    UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
      i64 count = columns - j * LANES;
      if (i >= rows || count <= 0) continue;
      vec sum = addend ? sums[i][j] + load(addend + i * addend_stride + j * LANES, count) : sums[i][j];
      store(c + i * c_stride + j * LANES, count, sum);
    }
  }
}

typedef struct {
  i64 threads, rows, columns, depth;
  Matrix a, b;
  float *c, *copied_rows;
  const float *addend;
  i64 addend_stride;
  TaskCounter *counters;
} MatmulBlock;

/* One thread's part of a product of at most BLOCK_ROWS rows and BLOCK_SLOTS slots. */
INLINE int multiply_block(MatmulBlock p, int is_bf16) {
#pragma omp for schedule(dynamic)
  for (i64 i = 0; i < p.rows; i += TASK_ROWS) {
    Matrix rows = {p.a.data + i * p.a.row_stride, p.a.row_stride, p.a.column_stride};
    copy_rows(p.rows - i, p.depth, rows, p.copied_rows + i * PITCH, is_bf16);
  }
  float *panels = scratch(BLOCK_SLOTS * BLOCK_COLUMNS);
  if (!panels) return NO_MEMORY;
  i64 slots = ceil_div(p.depth, 1 << is_bf16), down = ceil_div(p.rows, TASK_ROWS), copied_column = -1;
#if HAS_AMX
  if (is_bf16) configure_tiles();
#endif
  for (i64 task; (task = next_task(p.counters, p.threads, down * ceil_div(p.columns, BLOCK_COLUMNS))) >= 0;) {
    i64 column = task / down * BLOCK_COLUMNS, columns = min(BLOCK_COLUMNS, p.columns - column);
    i64 row = task % down * TASK_ROWS;
    if (column != copied_column) {
      Matrix b = {p.b.data + column * p.b.column_stride, p.b.row_stride, p.b.column_stride};
      copy_columns(p.depth, columns, b, panels, is_bf16);
      copied_column = column;
    }
    for (i64 i = row; i < min(row + TASK_ROWS, p.rows); i += copied_tile_rows(is_bf16))
      for (i64 j = 0; j < columns; j += PANEL) {
        const float *a = p.copied_rows + i * PITCH;
        const float *addend = p.addend ? p.addend + i * p.addend_stride + column + j : NULL;
        copied_tile(p.rows - i, columns - j, slots, a, panels + j * BLOCK_SLOTS, p.c + i * p.columns + column + j,
                    p.columns, addend, p.addend_stride, a + (TILE_ROWS + j / PANEL % TILE_ROWS) * PITCH, is_bf16);
      }
  }
#if HAS_AMX
  if (is_bf16) release_tiles();
#endif
  return OK;
}

/* Write a [rows, depth] @ b [depth, columns] to c. It is added to c if `accumulate`, or else to `bias` [columns] unless
   that is null. One stride each of a and b must be 1. */
int matmul(i64 threads, i64 rows, i64 columns, i64 depth, const float *a, i64 a_row_stride, i64 a_column_stride,
           const float *b, i64 b_row_stride, i64 b_column_stride, const float *bias, float *c, i64 accumulate,
           i64 is_bf16) {
  i64 block_rows = ceil_div(ceil_div(rows, ceil_div(rows, BLOCK_ROWS)), TASK_ROWS) * TASK_ROWS;
  i64 block_depth = ceil_div(depth, ceil_div(depth, is_bf16 ? 2 * BLOCK_SLOTS : BLOCK_SLOTS));
  float *copied_rows = aligned_alloc(64, block_rows * PITCH * sizeof(float));
  int status = copied_rows ? OK : NO_MEMORY;
  for (i64 i = 0; i < rows; i += block_rows)
    for (i64 k = 0; k < depth && status == OK; k += block_depth) {
      NEW_TASK_COUNTERS(counters);
      MatmulBlock block = {
          .threads = threads,
          .rows = min(block_rows, rows - i),
          .columns = columns,
          .depth = min(block_depth, depth - k),
          .a = {a + i * a_row_stride + k * a_column_stride, a_row_stride, a_column_stride},
          .b = {b + k * b_row_stride, b_row_stride, b_column_stride},
          .c = c + i * columns,
          .copied_rows = copied_rows,
          .addend = accumulate || k ? c + i * columns : bias,
          .addend_stride = accumulate || k ? columns : 0,
          .counters = counters,
      };
#pragma omp parallel num_threads(threads) reduction(| : status) if (rows * columns * depth > 64 * MIN_PARALLEL_SIZE)
      status |= is_bf16 ? multiply_block(block, 1) : multiply_block(block, 0);
    }
  free(copied_rows);
  return status;
}
