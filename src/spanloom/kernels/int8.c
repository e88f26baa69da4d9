/* Matmul with int8 weights. Activations are rounded to 7 bits, because without VNNI two products are added in 16 bits,
   which 8 would overflow. Each group of 128 in a row has a range of its own, so an outlier coarsens only its group.
   A group's sums are exact integers, and no result depends on the other rows or on the threads. */
#pragma once
#include "amx.h"
#include "tasks.h"
#include "tiles.h"

#define COLUMN_GROUP 16      /* The weights are [columns / COLUMN_GROUP][depth / 4][COLUMN_GROUP][4]. */
#define DEPTH_GROUP 128      /* Their depth is padded with zeros to a multiple of this, */
#define INT8_TASK_COLUMNS 64 /* and their columns to a multiple of this. */
#define INT8_BLOCK_ROWS (HAS_AMX ? 256 : 48) /* The activations of this many rows stay in the cache. */
#define MIN_AMX_ROWS 24 /* With fewer rows, reading the weights is the limit, and vectors are faster at that. */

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

/* DEPTH_GROUP activations of each row of a block. Each is (level - zero) * step. A row's step is NaN if any of its
   activations is not finite. */
typedef struct {
  uint8_t levels[INT8_BLOCK_ROWS][DEPTH_GROUP];
  float zero[INT8_BLOCK_ROWS], step[INT8_BLOCK_ROWS];
} RoundedGroup;

INLINE void round_group(i64 size, const float *x, RoundedGroup *out, i64 row) {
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
    *(bytes *)(out->levels[row] + k) =
        to_bytes((ivec)((uvec)round_to_integers(load(x + k, size - k) * scale) + (uvec)zero));
  out->zero[row] = zero[0];
  out->step[row] = range * (1.f / 126) + reduce_sum(zero_if_finite);
}

/* A block of rows, and the weights by which it is multiplied. */
typedef struct {
  i64 rows, columns, depth, groups, accumulate;
  const RoundedGroup *a; /* [groups] */
  const int8_t *weights;
  const float *group_sums, *scales, *bias;
  float *c;
} Int8Block;

/* A part of a block's result. Its sums are [rows][vectors]. With constants for these two, the loops unroll. */
typedef struct {
  i64 row, column;
  int rows, vectors;
} Int8Tile;

/* Turn the integer `sums` of one group into floats, and add them to `totals`. */
INLINE void add_group(const Int8Block *block, Int8Tile tile, i64 group, const ivec *sums, vec *totals) {
  const float *zero = block->a[group].zero + tile.row, *step = block->a[group].step + tile.row;
  UNROLLED for (int j = 0; j < tile.vectors; j++) {
    i64 column = tile.column + j * LANES;
    i64 offset = (column / COLUMN_GROUP * block->groups + group) * COLUMN_GROUP + column % COLUMN_GROUP;
    vec weight_sums = *(const vec *)(block->group_sums + offset);
    UNROLLED for (int i = 0; i < tile.rows; i++) {
      int n = i * tile.vectors + j;
      vec centered = __builtin_convertvector(sums[n], vec) - zero[i] * weight_sums; /* exact: all below 2^24 */
      totals[n] = FMA(centered, BROADCAST(step[i]), totals[n]);
    }
  }
}

/* Scale `totals`, add the bias, and write them to c. */
INLINE void write_totals(const Int8Block *block, Int8Tile tile, const vec *totals) {
  i64 columns = block->columns, accumulate = block->accumulate;
  UNROLLED for (int j = 0; j < tile.vectors; j++) {
    i64 column = tile.column + j * LANES, count = columns - column;
    if (count <= 0) break;
    vec scales = load(block->scales + column, count);
    vec bias = block->bias ? load(block->bias + column, count) : full(0);
    float *out = block->c + tile.row * columns + column;
    UNROLLED for (int i = 0; i < tile.rows; i++, out += columns)
      store(out, count, FMA(totals[i * tile.vectors + j], scales, accumulate ? bias + load(out, count) : bias));
  }
}

INLINE void prefetch_output_row(const Int8Block *block, Int8Tile tile, i64 i) {
  const float *out = block->c + (tile.row + i) * block->columns + tile.column;
  for (int j = 0; j < tile.vectors * LANES; j += 16) __builtin_prefetch(out + j, 1, 2);
}

/* Compute a tile of up to INT8_TILE_ROWS rows and PANEL columns. */
INLINE void tile_on_vectors(const Int8Block *block, Int8Tile tile) {
  i64 padded_depth = block->groups * DEPTH_GROUP;
  const int8_t *weights = block->weights + tile.column * padded_depth;
  for (i64 i = 0; i < tile.rows; i++) prefetch_output_row(block, tile, i);
  vec totals[INT8_TILE_ROWS * TILE_VECTORS] = {0};
  for (i64 group = 0; group < block->groups; group++) {
    ivec sums[INT8_TILE_ROWS * TILE_VECTORS] = {0};
    const uint8_t *levels = block->a[group].levels[tile.row];
    i64 depth = min(DEPTH_GROUP, block->depth - group * DEPTH_GROUP);
#pragma GCC unroll 2
    for (i64 k = 0; k < depth; k += 4, weights += 4 * COLUMN_GROUP) {
      ivec parts[TILE_VECTORS];
      UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
        i64 column = j * LANES, in_group = column % COLUMN_GROUP;
        const int8_t *address = weights + (column - in_group) * padded_depth + in_group * 4;
        if (!in_group) __builtin_prefetch(address + PANEL * padded_depth, 0, 2);
        parts[j] = *(const quads *)address;
      }
      UNROLLED for (int i = 0; i < tile.rows; i++) {
        ivec quad = *(const int32_t *)(levels + i * DEPTH_GROUP + k) + (ivec){0};
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
          int n = i * TILE_VECTORS + j;
          sums[n] = add_products(sums[n], quad, parts[j]);
          __asm__("" : "+v"(sums[n])); /* Without this, gcc copies the sums in every iteration. */
        }
      }
    }
    __asm__("" : "+m"(totals)); /* The registers are for the sums. */
    add_group(block, tile, group, sums, totals);
    __asm__("" : "+m"(totals));
  }
  write_totals(block, tile, totals);
}

/* Compute the block's INT8_TASK_COLUMNS columns from `first` on. */
static void columns_on_vectors(const Int8Block *block, i64 first) {
  for (i64 j = first; j < min(first + INT8_TASK_COLUMNS, block->columns); j += PANEL)
    for (i64 i = 0; i < block->rows; i += INT8_TILE_ROWS) {
#define INT8_CASE(count)                                                                        \
  case count:                                                                                   \
    if (count <= INT8_TILE_ROWS) tile_on_vectors(block, (Int8Tile){i, j, count, TILE_VECTORS}); \
    break;
      switch (min(block->rows - i, INT8_TILE_ROWS)) {
        INT8_CASE(1) INT8_CASE(2) INT8_CASE(3) INT8_CASE(4) INT8_CASE(5) INT8_CASE(6)
      }
    }
}

#if HAS_AMX
/* Begin to multiply one group. Its sums stay in the tile registers. */
INLINE void start_group(const Int8Block *block, Int8Tile tile, i64 group) {
  i64 padded_depth = block->groups * DEPTH_GROUP;
  const uint8_t *levels = block->a[group].levels[tile.row];
  const int8_t *weights = block->weights + tile.column * padded_depth + group * DEPTH_GROUP * COLUMN_GROUP;
  zero_tile_sums();
  UNROLLED for (i64 k = 0; k < DEPTH_GROUP; k += 64)
    add_tile_products(levels + k, DEPTH_GROUP, weights + k * COLUMN_GROUP, 64, COLUMN_GROUP * padded_depth, 0);
}

/* Compute a tile of up to AMX_SIZE rows and columns. The vectors add each group while AMX multiplies the next. */
INLINE void tile_on_amx(const Int8Block *block, Int8Tile tile) {
  i64 groups = block->groups;
  _Alignas(64) vec totals[AMX_SIZE * AMX_SIZE / LANES];
  ivec sums[AMX_SIZE * AMX_SIZE / LANES];
  start_group(block, tile, 0);
  UNROLLED for (int n = 0; n < tile.rows * tile.vectors; n++) totals[n] = (vec){0};
  for (i64 group = 0; group < groups; group++) {
    store_tile_sums(sums, AMX_SIZE * sizeof(int32_t));
    if (group + 1 < groups) start_group(block, tile, group + 1);
    for (i64 i = group; i < tile.rows; i += groups) prefetch_output_row(block, tile, i);
    add_group(block, tile, group, sums, totals);
  }
  write_totals(block, tile, totals);
}

/* This gives the same bits as `columns_on_vectors`. */
static void columns_on_amx(const Int8Block *block, i64 first) {
  configure_tiles();
  for (i64 j = first; j < min(first + INT8_TASK_COLUMNS, block->columns); j += AMX_SIZE)
    for (i64 i = 0; i < block->rows; i += AMX_SIZE) {
      if (block->rows - i >= AMX_SIZE) tile_on_amx(block, (Int8Tile){i, j, AMX_SIZE, AMX_SIZE / LANES});
      else tile_on_amx(block, (Int8Tile){i, j, block->rows - i, AMX_SIZE / LANES});
    }
  release_tiles();
}
#else
#define columns_on_amx columns_on_vectors
#endif

/* Write a [rows, depth] @ weights + bias to c [rows, columns], or add it if `accumulate`. `group_sums` has the sums of
   each DEPTH_GROUP weights of a column, as [columns / COLUMN_GROUP][depth / DEPTH_GROUP][COLUMN_GROUP]. */
int int8_matmul(i64 threads, i64 rows, i64 columns, i64 depth, const float *a, const int8_t *weights,
                const float *group_sums, const float *scales, const float *bias, float *c, i64 accumulate) {
  i64 groups = ceil_div(depth, DEPTH_GROUP), across = ceil_div(columns, INT8_TASK_COLUMNS);
  int status = OK;
  NEW_TASK_COUNTERS(counters);
#pragma omp parallel num_threads(threads) reduction(| : status) if (rows * columns * depth > 16 * MIN_PARALLEL_SIZE)
  {
    RoundedGroup *rounded = (RoundedGroup *)scratch(groups * sizeof(RoundedGroup) / sizeof(float));
    i64 rounded_row = -1;
    status = rounded ? OK : NO_MEMORY;
    for (i64 task; rounded && (task = next_task(counters, threads, ceil_div(rows, INT8_BLOCK_ROWS) * across)) >= 0;) {
      i64 row = task / across * INT8_BLOCK_ROWS, block_rows = min(INT8_BLOCK_ROWS, rows - row);
      for (i64 i = 0; row != rounded_row && i < block_rows; i++)
        for (i64 group = 0; group < groups; group++) {
          const float *x = a + (row + i) * depth + group * DEPTH_GROUP;
          /* A constant size is faster. */
          if ((group + 1) * DEPTH_GROUP <= depth) round_group(DEPTH_GROUP, x, rounded + group, i);
          else round_group(depth % DEPTH_GROUP, x, rounded + group, i);
        }
      rounded_row = row;
      Int8Block block = {block_rows, columns,    depth,  groups, accumulate,       rounded,
                         weights,    group_sums, scales, bias,   c + row * columns};
      (block_rows < MIN_AMX_ROWS ? columns_on_vectors : columns_on_amx)(&block, task % across * INT8_TASK_COLUMNS);
    }
  }
  return status;
}
