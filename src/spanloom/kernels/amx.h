/* Intel's Advanced Matrix Extensions: eight tile registers of 16 rows by 64 bytes. The tiles 0 to 3 hold a square of 32
   by 32 sums, and the others hold two tiles of each factor. */
#pragma once
#include "vectors.h"

#define AMX_SIZE 32 /* rows and columns of the sums */

/* library.py defines AMX_PERMITTED if Linux lets this process use the tiles. */
#if defined(AMX_PERMITTED) && defined(__AMX_INT8__) && defined(__AMX_BF16__) && LANES == 16
#define HAS_AMX 1

/* AddressSanitizer can't see what a tile reads or writes, so this reads the same memory for it. */
INLINE void check_tile(const void *address, i64 stride) {
#ifdef __SANITIZE_ADDRESS__
  for (i64 i = 0; i < 16; i++) (void)*(const volatile vec *)(address + i * stride);
#endif
}

/* gcc's intrinsics do not declare the memory that a tile reads, so it could drop the stores before them. */
#define ACCESS_TILE(instruction, address, stride) \
  check_tile(address, stride);                    \
  __asm__ volatile(instruction : : "r"(address), "r"(stride) : "memory")
#define LOAD_TILE(tile, address, stride) ACCESS_TILE("tileloadd (%0,%1,1), %%tmm" #tile, address, stride)
#define STORE_TILE(tile, address, stride) ACCESS_TILE("tilestored %%tmm" #tile ", (%0,%1,1)", address, stride)

/* A thread calls these two before and after it uses the tiles, since torch's libraries give them other shapes. */
INLINE void configure_tiles(void) {
  static const struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } configuration = {.palette = 1, .row_bytes = {[0 ... 7] = 64}, .rows = {[0 ... 7] = 16}};
  __asm__ volatile("ldtilecfg %0" : : "m"(configuration));
}
INLINE void release_tiles(void) { _tile_release(); }

INLINE void zero_tile_sums(void) {
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
}

/* Add to the sums the product of `a` [32 rows][64 bytes] and two matrices [16][16 columns][4 bytes], the second of
   which is `b_offset` after `b`. They are both bf16, or else `a` is uint8 and `b` int8. Strides are in bytes. */
INLINE void add_tile_products(const void *a, i64 a_stride, const void *b, i64 b_stride, i64 b_offset, int is_bf16) {
#define MULTIPLY(sums, left, right)               \
  if (is_bf16) _tile_dpbf16ps(sums, left, right); \
  else _tile_dpbusd(sums, left, right)
  LOAD_TILE(4, a, a_stride);
  LOAD_TILE(6, b, b_stride);
  MULTIPLY(0, 4, 6);
  LOAD_TILE(7, b + b_offset, b_stride);
  MULTIPLY(1, 4, 7);
  LOAD_TILE(5, a + 16 * a_stride, a_stride);
  MULTIPLY(2, 5, 6);
  MULTIPLY(3, 5, 7);
}

/* Write the sums to `out`, whose rows are `stride` bytes apart. */
INLINE void store_tile_sums(void *out, i64 stride) {
  STORE_TILE(0, out, stride);
  STORE_TILE(1, out + 64, stride);
  STORE_TILE(2, out + 16 * stride, stride);
  STORE_TILE(3, out + 16 * stride + 64, stride);
}
#else
#define HAS_AMX 0
#endif
