/* Attention during generation, for one new token per sequence. `dim`, the size of a head, is a multiple of 16. */
#include "tiles.h"

#define KEY_BLOCK (LANES / 4) /* The logits of this many keys and four queries fill one vector. */
#define VALUE_BLOCK 32        /* Summing this many values at a time reads memory nearly in order. */

/* Return the vector whose lane i is the sum of the lanes of x[i]. This overwrites x. */
INLINE vec reduce_sums(vec x[LANES]) {
  UNROLLED for (int count = LANES / 2; count; count /= 2) {
    UNROLLED for (int i = 0; i < count; i++)
      x[i] = __builtin_shuffle(x[2 * i], x[2 * i + 1], LANE * 2) +
             __builtin_shuffle(x[2 * i], x[2 * i + 1], LANE * 2 + 1);
  }
  return x[0];
}

/* Cross-attention: each input's queries attend to that input's encoder tokens.
     spans   [inputs, 2], where each input's tokens start and end
     q, out  [inputs, queries, heads, dim]
     k, v    [tokens, heads, dim] */
int decode_cross_attention(i64 threads, i64 inputs, i64 queries, i64 tokens, i64 heads, i64 dim, const i64 *spans,
                           const float *q, const float *k, const float *v, float *out) {
  for (i64 input = 0; input < inputs; input++)
    if (spans[2 * input] < 0 || spans[2 * input] >= spans[2 * input + 1] || spans[2 * input + 1] > tokens)
      return BAD_INDEX;
  i64 stride = heads * dim;
  int status = OK;
#pragma omp parallel for num_threads(threads) reduction(| : status) collapse(2) schedule(dynamic, heads)
  for (i64 input = 0; input < inputs; input++)
    for (i64 h = 0; h < heads; h++) {
      i64 length = spans[2 * input + 1] - spans[2 * input];
      i64 pitch = (ceil_div(length, LANES) | 1) * LANES; /* between rows of weights */
      i64 q_offset = input * queries * stride + h * dim, k_offset = spans[2 * input] * stride + h * dim;
      float *weights = scratch((queries + 3) * pitch);
      if (!weights) {
        status = NO_MEMORY;
        continue;
      }
      float max_logit;
      for (i64 j = 0; j < length; j += KEY_BLOCK)
        for (i64 i = 0; i < queries; i += 4) {
          vec dots[LANES] = {0};
          for (i64 d = 0; d < dim; d += LANES) {
            UNROLLED for (int dj = 0; dj < KEY_BLOCK; dj++) {
              const float *key = k + k_offset + min(j + dj, length - 1) * stride + d;
              __builtin_prefetch(key + 2 * KEY_BLOCK * stride, 0, 2);
              UNROLLED for (int di = 0; di < 4; di++)
                dots[di * KEY_BLOCK + dj] +=
                    *(const vec *)(q + q_offset + min(i + di, queries - 1) * stride + d) * *(const vec *)key;
            }
          }
          vec logits = reduce_sums(dots);
          UNROLLED for (int n = 0; n < LANES; n++) weights[(i + n / KEY_BLOCK) * pitch + j + n % KEY_BLOCK] = logits[n];
        }
      for (i64 i = 0; i < queries; i++) {
        float scale = 1 / unnormalized_softmax(weights + i * pitch, length, &max_logit);
        for (i64 j = 0; j < length; j += LANES) *(vec *)(weights + i * pitch + j) *= scale;
      }
      for (i64 j = 0; j < length; j += VALUE_BLOCK)
        for (i64 d = 0; d < dim; d += PANEL)
          for (i64 i = 0; i < queries; i += 4) {
            const float *values = v + k_offset + j * stride + d;
            matmul_tile(min(4, queries - i), dim - d, min(VALUE_BLOCK, length - j),
                        (Matrix){weights + i * pitch + j, pitch, 1}, values, stride, out + q_offset + i * stride + d,
                        stride, j > 0, values);
          }
    }
  return status;
}

/* Self-attention: add each row's new key and value to the KV cache, then attend to the row's `length` tokens.
     cache_slots  [rows, max_length], the slot that holds each token of a row, so that reordering beams moves no keys
     qkv          [rows, 3, heads, dim], for the new tokens
     kv_cache     [slots, 2, heads, dim]
     bias         [heads, max_length], indexed by key position - query position + max_length - 1
     out          [rows, heads, dim] */
int decode_self_attention(i64 threads, i64 rows, i64 heads, i64 dim, i64 length, i64 max_length, i64 slots,
                          const i64 *cache_slots, const float *qkv, float *kv_cache, const float *bias, float *out) {
  for (i64 row = 0; row < rows; row++)
    for (i64 t = 0; t < length; t++)
      if ((uint64_t)cache_slots[row * max_length + t] >= (uint64_t)slots) return BAD_INDEX;
  i64 stride = heads * dim;
  i64 pitch = ceil_div(length, LANES) * LANES; /* between rows of weights */
  int status = OK;
#pragma omp parallel for num_threads(threads) reduction(| : status)
  for (i64 row = 0; row < rows; row++) {
    const float *q = qkv + row * 3 * stride;
    float *weights = scratch(heads * pitch);
    if (!weights) {
      status = NO_MEMORY;
      continue;
    }
    float *out_row = out + row * stride;
    float max_logit;
#define CACHED(t) (kv_cache + cache_slots[row * max_length + (t)] * 2 * stride)
    __builtin_memcpy(CACHED(length - 1), q + stride, 2 * stride * sizeof(float));
    for (i64 t = 0; t < length; t++) {
      const float *k = CACHED(t), *next_k = CACHED(min(t + 2, length - 1));
      for (i64 h = 0; h < heads; h++) {
        vec dot = {0};
        for (i64 d = h * dim; d < (h + 1) * dim; d += LANES) {
          __builtin_prefetch(next_k + d, 0, 2);
          dot += *(const vec *)(q + d) * *(const vec *)(k + d);
        }
        weights[h * pitch + t] = reduce_sum(dot) + bias[h * max_length + max_length - length + t];
      }
    }
    for (i64 h = 0; h < heads; h++) {
      float scale = 1 / unnormalized_softmax(weights + h * pitch, length, &max_logit);
      for (i64 t = 0; t < length; t += LANES) *(vec *)(weights + h * pitch + t) *= scale;
    }
    __builtin_memset(out_row, 0, stride * sizeof(float));
    for (i64 t = 0; t < length; t++) {
      const float *v = CACHED(t) + stride, *next_v = CACHED(min(t + 2, length - 1)) + stride;
      for (i64 h = 0; h < heads; h++)
        for (i64 d = h * dim; d < (h + 1) * dim; d += LANES) {
          __builtin_prefetch(next_v + d, 0, 2);
          *(vec *)(out_row + d) += weights[h * pitch + t] * *(const vec *)(v + d);
        }
    }
  }
  return status;
}
