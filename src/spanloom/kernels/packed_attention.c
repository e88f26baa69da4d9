/* Attention for layer.c. Without dropout and a backward pass, it can skip queries and normalize after summing. */
#pragma once
#include "attention.c"

#define INFERENCE_BLOCK 24 /* The weights of this many queries stay in the L1 cache. */

/* Divide each row of `out` [queries, dim] by its entry in `sums`. */
INLINE void divide_rows(i64 queries, i64 dim, const float *sums, float *out, i64 stride) {
  for (i64 i = 0; i < queries; i++)
    for (i64 j = 0; j < dim; j += LANES)
      store(out + i * stride + j, dim - j, load(out + i * stride + j, dim - j) * (1 / sums[i]));
}

/* Replace `logits` [vectors] with exp(logits - their maximum), and return the sum. A masked one becomes 2^-100. */
INLINE float exponentiate(vec *logits, i64 vectors) {
  vec maxima = logits[0], sum = {0};
  for (i64 n = 1; n < vectors; n++) maxima = maximum(maxima, logits[n]);
  float largest = reduce_max(maxima);
  for (i64 n = 0; n < vectors; n++) {
    /* 2^x = 2^n * 2^r, with |r| <= 1 / 2 and a minimax polynomial for 2^r. It is exact to 2e-7, and NaN propagates. */
    vec x = maximum(full(-100), (logits[n] - largest) * 1.44269504f);
    vec shifted = x + 12582912; /* See `vec_exp`. */
    vec r = x - (shifted - 12582912);
    static const float coefficients[] = {0.00967554246f, 0.0555071329f, 0.240221197f, 0.693146967f, 1.00000007f};
    vec power = full(0.00132764714f);
    UNROLLED for (int i = 0; i < 5; i++) power = FMA(power, r, full(coefficients[i]));
    sum += logits[n] = power * (vec)(((uvec)shifted + 127) << 23);
  }
  return reduce_sum(sum);
}

/* An encoder's self-attention in inference, from `qkv` [tokens, 3, heads, dim] to `out` [tokens, heads, dim]. Both
   begin at the token `starts[0]`. Only the first `query_counts` [examples] queries of each example are computed. */
static int attend_packed(i64 threads, i64 examples, i64 heads, i64 dim, i64 max_keys, i64 window, const i64 *starts,
                         const i64 *query_counts, const float *qkv, const float *bias, float *out) {
  i64 width = heads * dim;
  int status = OK;
#pragma omp parallel for num_threads(threads) reduction(| : status) collapse(2) schedule(dynamic)
  for (i64 e = 0; e < examples; e++)
    for (i64 h = 0; h < heads; h++) {
      i64 start = starts[e] - starts[0], length = starts[e + 1] - starts[e];
      i64 pitch = (ceil_div(length, LANES) | 1) * LANES;
      float *k_transposed = scratch(packed_size(dim, length) + packed_size(length, dim) + INFERENCE_BLOCK * pitch);
      if (!k_transposed) {
        status = NO_MEMORY;
        continue;
      }
      float *v_packed = k_transposed + packed_size(dim, length), *weights = v_packed + packed_size(length, dim);
      const float *q = qkv + start * 3 * width + h * dim;
      pack_panels(dim, length, (Matrix){q + width, 1, 3 * width}, k_transposed);
      pack_panels(length, dim, (Matrix){q + 2 * width, 3 * width, 1}, v_packed);
      for (i64 first = 0; first < query_counts[e]; first += INFERENCE_BLOCK) {
        i64 queries = min(INFERENCE_BLOCK, query_counts[e] - first);
        i64 first_key = keys_start(first, window) / PANEL * PANEL;
        i64 keys = keys_end(first + queries - 1, length, 0, window) - first_key, vectors = ceil_div(keys, LANES);
        matmul_panels(queries, vectors * LANES, dim, (Matrix){q + first * 3 * width, 3 * width, 1},
                      k_transposed + first_key * dim, dim, weights, pitch, 0);
        float sums[INFERENCE_BLOCK];
        for (i64 i = first; i < first + queries; i++) {
          float *row = weights + (i - first) * pitch;
          i64 visible = keys_end(i, length, 0, window) - first_key;
          for (i64 j = 0; bias && j < visible; j += LANES)
            *(vec *)(row + j) += load(bias + h * (2 * max_keys - 1) + max_keys - 1 - i + first_key + j, visible - j);
          mask_first(row, keys_start(i, window) - first_key);
          for (i64 j = visible / LANES * LANES; j < vectors * LANES; j += LANES)
            *(vec *)(row + j) = where(first_lanes(visible - j), *(vec *)(row + j), full(-INFINITY));
        }
        for (i64 i = 0; i < queries; i++) sums[i] = exponentiate((vec *)(weights + i * pitch), vectors);
        float *results = out + (start + first) * width + h * dim;
        matmul_panels(queries, dim, keys, (Matrix){weights, pitch, 1}, v_packed + first_key * PANEL, length, results,
                      width, 0);
        divide_rows(queries, dim, sums, results, width);
      }
    }
  return status;
}
