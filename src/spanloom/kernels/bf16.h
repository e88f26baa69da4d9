/* Rounding to bf16, and products in it. A slot is 32 bits: two neighbouring depths with `is_bf16`, or else one float. */
#pragma once
#include "vectors.h"

/* Return sums + a * b. A processor without bf16 gets the same products by other means, which only tests use. */
INLINE vec multiply_slots(vec sums, vec a, vec b, int is_bf16) {
  if (!is_bf16) return FMA(a, b, sums);
#if defined(__AVX512BF16__) && LANES == 16
  return (vec)_mm512_dpbf16_ps((__m512)sums, (__m512bh)a, (__m512bh)b);
#else
  sums = FMA((vec)((uvec)a & 0xFFFF0000), (vec)((uvec)b & 0xFFFF0000), sums);
  return FMA((vec)((uvec)a << 16), (vec)((uvec)b << 16), sums);
#endif
}

/* `to_bf16` rounds two vectors into one, the first before the second. `bf16_pairs` interleaves them. */
#if defined(__AVX512BF16__) && LANES == 16
INLINE vec to_bf16(vec first, vec second) { return (vec)_mm512_cvtne2ps_pbh(second, first); }
INLINE vec bf16_pairs(vec even, vec odd) {
  return (vec)_mm512_permutexvar_epi16((__m512i)(LANE | (LANE + LANES) << 16), (__m512i)to_bf16(even, odd));
}
#else
INLINE vec bf16_pairs(vec even, vec odd) { return (vec)(round_to_bf16(even) | round_to_bf16(odd) << 16); }
INLINE vec to_bf16(vec first, vec second) {
  return bf16_pairs(__builtin_shuffle(first, second, LANE * 2), __builtin_shuffle(first, second, LANE * 2 + 1));
}
#endif

/* Load LANES slots, from `slot` on, of a contiguous line of `depth` floats. */
INLINE vec load_along(const float *line, i64 slot, i64 depth, int is_bf16) {
  if (!is_bf16) return load(line + slot, depth - slot);
  i64 k = 2 * slot;
  vec first = load(line + k, depth - k);
  vec second = k + LANES < depth ? load(line + k + LANES, depth - k - LANES) : full(0);
  return to_bf16(first, second);
}
